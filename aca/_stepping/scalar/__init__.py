"""The loop for one trajectory, or for a batch that shares its steps. Its times are floats.

loop       attempts steps until the end is reached
integrate  runs the loop, and collects what was asked for
outputs    reads the output times that fall in a step
events     the event that ends the solve
solution   from those results to a `Solution`
"""
