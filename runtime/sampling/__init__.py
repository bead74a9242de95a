"""From logits to an answer: what a request asks for, the choice of tokens, and their text."""

from woodstar.runtime.sampling.params import Constraint as Constraint
from woodstar.runtime.sampling.params import Sampling as Sampling
