"""The user's optimizer class, run on one rank's shard.

An `updater` builds one inner optimizer over the pieces that the rank owns, and lends it their state
for each call. `gather` then all-gathers the new weights. `local_state` holds the state between
steps, and `reshard` moves it between plans: the plain format is the plan with a single owner.
"""
