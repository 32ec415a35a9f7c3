"""The forward pass, which is the same for every gradient mode.

loop       attempts steps until the end is reached
integrate  runs the loop, and collects what was asked for
outputs    reads output times and interpolation pieces from a step
dense      the solution between steps, from those pieces
events     finds the time of an event, and differentiates it
danger     signs that the steps may not resolve the gradient
progress   a progress bar over time
"""
