"""What `Bank` replaces, until its last users have moved."""

from contextlib import AbstractContextManager

from qd4v_core.models.bank import Bank
from qd4v_core.models.digests import digest_of_code, digest_of_module, key_of, made_by
from qd4v_core.models.features import ExtractorHost, FeatureExtractor
from qd4v_core.storage.feature_store import FeatureStore

__all__ = ["MapCache", "StageKeys", "digest_of_code", "key_of", "made_by"]


class StageKeys:
    def __init__(self, extractor: FeatureExtractor) -> None:
        self.path_to, self.of_module = extractor.path_to, digest_of_module


class MapCache:
    def __init__(self, host: ExtractorHost, store: FeatureStore | None = None) -> None:
        self.host, self.bank = host, Bank(store)

    def in_use(self, exact: bool = False) -> AbstractContextManager[None]:
        return self.bank.keeping(self.host, exact)
