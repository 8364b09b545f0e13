"""The pickles of `Samples` that latentcache 0.1 wrote import `Spec` from here."""

from latentcache.sampling.query import SampleSpec

Spec = SampleSpec
