"""``optimizer.state``: whole on every rank, though each holds 1/N of it.

Note [Parts and views]
    A rank's *parts* (`shard`) change only in a joint operation, such as a step. Between two of
    them any rank may therefore read any part, and gets the same whatever its owner is doing.

    What the loop sees is the rank's *view* (`view`): ordinary dicts of `stand_in` tensors. An edit
    changes the view alone, as it would change one DDP replica, and is kept as an `expression` over
    the parts. At the next joint operation each rank *folds* its view into its own parts (`edits`).

`local_state` ties these to a layout and an updater.
"""
