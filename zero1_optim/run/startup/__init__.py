"""This folder goes on PYTHONPATH, so it must hold nothing that could hide a script's modules."""
