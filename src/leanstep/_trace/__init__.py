"""`GradManager`, and `trace`, which turns a whole training step into a static graph.

A traced call goes through these modules, in this order:

    arguments   splits the arguments into tensors and a key
    capture     rehearses the body once, leaving no mark, with the help of
      recorder    which writes each operator on a `tape`,
      draws       which keeps operators off the real random generators,
      reads       which knows the functions that read values,
      lookups     which keeps tables out of the operators' reach,
      backward    which does the same for `.grad`,
      objects     which notices modules and optimizers,
      lines       which sees each line of Python that runs, and reads its names with `source`,
      watch       which follows those names to Python's state, or says that it can't, and
      places      which turns that state into the `conditions` under which the tape holds
    schedule    prunes the tape, and finds the stretches that `inductor` can compile
    program     makes a function of it
    runtime     is what that function calls besides operators
    graph       tests whether a program still stands for the function
    traced      keeps the graphs, and picks one for each call
"""

from leanstep._trace.manager import GradManager
from leanstep._trace.traced import trace

__all__ = ["GradManager", "trace"]

GradManager.__module__ = trace.__module__ = "leanstep"
