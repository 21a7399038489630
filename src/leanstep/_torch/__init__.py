"""Every private name of PyTorch's that leanstep needs, in a file for each job.

The tests of torch's internals fail when a new torch changes one of them. The files that serve only
one feature are not imported here, so that such a change can't break the other features.
"""

# ruff: noqa: F403
from leanstep._torch.autograd import *
from leanstep._torch.ddp import *
from leanstep._torch.hooks import *
from leanstep._torch.modes import *
from leanstep._torch.operators import *
from leanstep._torch.shards import *
from leanstep._torch.tensors import *
from leanstep._torch.wrappers import *
