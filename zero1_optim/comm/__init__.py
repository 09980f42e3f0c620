"""How ranks talk.

Collectives pair up by position, so ranks that disagree would hang or mix unrelated data. The
optimizers of a process group therefore share a `context` with private connections, a `link`. Over
it ranks exchange a header before each collective phase (`control`), answer one rank's reads
(`rpc`), and turn a dead or late peer into an error (`monitor`). The rest of the package sees a
`channel`, whose buckets go through a `transport`. A step costs three small exchanges between hosts.
"""
