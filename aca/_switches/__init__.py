"""Fields that jump, as `torch.where(z < level, a, b)` does.

The gradient of such a solve has a term from the time of each jump, which backpropagation drops. So
each comparison is held fixed during a step, and the difference of its two sides is an event, as in
Modelica. The held values are one more member of the state, and the event's reset changes them.

holding    running the field with the operations of `aca._field.jumps` held
tracing    what each value of one evaluation depends on
timed      finding the times of the switches that depend on time alone, which become stops
detection  which of those operations are jumps and not kinks, and which signals the field reads
field      the rewritten field and its event function, with sliding, and the held values' layout
resets     how the held values change at a switch
hidden     jumps that none of this has shown, found from the steps
chord      the field along one step, for that search
rewriting  the problem that has all this, and its solution in the user's terms
"""
