"""The content-keyed compilation cache."""

from jax_clusterjit._cache.by_contents import ByContents
from jax_clusterjit._cache.constants import GuaranteedConstants
from jax_clusterjit._cache.key import CacheKey, fingerprint, key_of
from jax_clusterjit._cache.programs import Shortcuts, run, stage
from jax_clusterjit._cache.store import STORE, User, cache_info, clear_cache, set_cache_size

__all__ = [
    "STORE",
    "ByContents",
    "CacheKey",
    "GuaranteedConstants",
    "Shortcuts",
    "User",
    "cache_info",
    "clear_cache",
    "fingerprint",
    "key_of",
    "run",
    "set_cache_size",
    "stage",
]
