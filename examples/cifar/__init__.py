"""Image classification with an ODE-ResNet. `train.py` and `evaluate.py` are the commands."""
