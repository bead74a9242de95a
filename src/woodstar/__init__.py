"""An asyncio runtime for Mixture-of-Experts models larger than RAM. The API is `woodstar.runtime`.

The links beside this file let editors and type checkers find the folders at the top of a checkout.
"""

__version__ = "0.2.0"
