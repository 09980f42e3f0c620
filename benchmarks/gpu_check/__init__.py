"""One command that checks zero1_optim on a GPU, and writes a report. See docs/gpu.rst.

python -m benchmarks.gpu_check [--rehearse]
"""
