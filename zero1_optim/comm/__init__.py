"""How ranks talk: the private link, the gate, the side channel and the transports."""
