"""What a step costs in time: measured on real ranks, and counted on the simulated device."""
