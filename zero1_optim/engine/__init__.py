"""One optimizer's life: connecting, laying out, stepping and closing.

Frameworks build an optimizer first, and only then make the process group, move the model and load
it. So the `engine` looks at the world before every joint operation, and makes its `connection`, or
has the `planner` make a new layout, when it must. The `stepper` runs a step, in which `replicas`
catches ranks that differ. In a steady step that costs a few list comparisons and one handshake.
"""
