"""Races zero1_optim against its peers, in step time, bytes sent and peak memory.

A machine's speed drifts, so all contenders of a case stay alive, in processes of their own
(`jobs`), and take turns (`measure`). The run fails if their losses differ (`results`).
"""
