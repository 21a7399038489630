"""`GradManager`, and `trace`, which turns a whole training step into a static graph.

The *body* is the user's function. A *dry run* is the one call of it that is recorded, and whose
effects are then undone. A *stand-in* is the alias that the body gets in place of a tensor argument.
*Guards* are what must still be true for a later call to reuse the graph.

A traced call goes through these modules, in this order:

    arguments   splits the arguments into tensors and a key
    capture     runs the body once, leaving no mark, with the help of
      recorder    which writes each operator in a `recording`,
      draws       which keeps operators off the real random generators,
      custom      which keeps a custom operator from running twice,
      reads       which knows the functions that read values,
      queries     which notes what else is asked of tensors,
      lookups     which keeps tables out of the operators' reach,
      backward    which does the same for `.grad`,
      switches    which follows torch's own switches,
      objects     which notices modules and optimizers,
      lines       which sees each line of Python run, and has its `names` from its `bytecode`,
      watch       which follows those names through `namespaces` and `contents`, or refuses,
      exposure    which adds what C code can read of an object,
      libraries   which adds what trusted packages (see `source`) can read,
      callbacks   which does so for Python that only a replay runs, and
      snapshot    which turns that state into the `guards` under which the recording holds
    schedule    prunes the recording, and finds the segments that `inductor` can compile
    program     makes a function of it
    runtime     is what that function calls besides operators
    graph       tests whether a program still stands for the function
    traced      keeps the graphs, and picks one for each call
"""

from leanstep._trace.manager import GradManager
from leanstep._trace.traced import trace

__all__ = ["GradManager", "trace"]

GradManager.__module__ = trace.__module__ = "leanstep"
