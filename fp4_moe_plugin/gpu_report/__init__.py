"""`scripts/gpu_report.sh`: every check that needs a GPU, within a time limit, with one report.

The supervising process needs only the standard library, so it can report on a Python that lacks everything else.
PyTorch and vLLM are imported by the programs in `programs/`, each of which runs as a step.
"""
