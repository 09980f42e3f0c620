"""How ranks talk.

Collectives pair up by position, so ranks that disagree would hang or mix unrelated data. The
optimizers of a process group therefore form a `context` with a private gloo `link`. On it ranks meet
at a `control` before each joint operation, answer one-rank reads through `rpc`, and let a `monitor`
turn a dead or late peer into an error. Buckets go through an optimizer's `channel`, to a
`transport`. A step costs three small exchanges between the hosts.
"""
