"""Trusted publishing: trading the CI job's identity for a short-lived token of the index."""

import time
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

import id as identity
import requests

from runner_agent.errors import KitError

_LIFE_SECONDS = 900
_RENEWAL_SECONDS = 780  # the index looks at the token only when a whole file has arrived
_TIMEOUT_SECONDS = 30
_HINT = "register this workflow as the project's trusted publisher, and give the job id-token: write"


class TrustedToken:
    def __init__(self, repository_url: str, session: requests.Session) -> None:
        self._base, self._session = urljoin(repository_url, "/_/oidc/"), session
        self._token, self._expires = "", 0.0

    def get(self) -> str:
        if time.time() > self._expires - _RENEWAL_SECONDS:
            try:
                self._mint()
            except KitError:
                if time.time() > self._expires:  # GitLab gives a job one identity, which mints once
                    raise
        return self._token

    def _mint(self) -> None:
        try:
            proof = identity.detect_credential(self._ask("GET", "audience", "audience")["audience"])
        except identity.IdentityError as error:
            raise KitError(
                f"the CI service gives this job no identity: {str(error).partition('(')[0]}", _HINT
            ) from None
        if proof is None:
            raise KitError(
                "there is no credential", "set TWINE_PASSWORD to a token, or run in CI as a trusted publisher"
            )
        minted = self._ask("POST", "mint-token", "token", json={"token": proof})
        self._token, self._expires = minted["token"], minted.get("expires") or time.time() + _LIFE_SECONDS

    def _ask(self, method: str, path: str, wanted: str, **options: Any) -> dict[str, Any]:
        try:
            reply = self._session.request(
                method, self._base + path, timeout=_TIMEOUT_SECONDS, allow_redirects=False, **options
            )
        except requests.RequestException:
            raise KitError(f"{self._base}{path} does not answer", "check the network and the proxy") from None
        cause = f"status {reply.status_code}"
        with suppress(ValueError, LookupError, TypeError):
            if wanted in (content := reply.json()):
                return dict(content)
            cause = "; ".join(f"{error['code']}: {error['description']}" for error in content["errors"])
        raise KitError(f"the index refuses trusted publishing: {cause}", _HINT)
