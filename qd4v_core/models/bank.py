"""The frozen maps that one command has computed."""

from contextlib import AbstractContextManager

from qd4v_core.models.caching import MapCache
from qd4v_core.models.features import ExtractorHost
from qd4v_core.storage.feature_store import FeatureStore


class Bank:
    def __init__(self, store: FeatureStore | None = None) -> None:
        self.store = store or FeatureStore.named()

    def keeping(self, host: ExtractorHost, exact: bool = False) -> AbstractContextManager[None]:
        return MapCache(host, self.store).in_use(exact)
