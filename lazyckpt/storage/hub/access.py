"""Checks before any work that the token may write to a Hub repo, and that the Hub will accept the output."""

import json

from lazyckpt.errors import RefusedError, some
from lazyckpt.storage.filenames import CARD
from lazyckpt.storage.hub.client import HubClient, MissingRepoError, parsing_answer
from lazyckpt.storage.sizes import format_size
from lazyckpt.storage.source import ByteSource, MemorySource

FREE_PRIVATE_BYTES = 100 * 10**9
"""A free account's quota for private repos. See https://huggingface.co/docs/hub/storage-limits."""


def refuse_unwritable(client: HubClient, label: str, *, repo_exists: bool, create_pr: bool) -> None:
    if "authorization" not in client.headers:
        raise RefusedError(f"Writing to {label} needs a token. Log in with `hf auth login`, or set HF_TOKEN.")
    if repo_exists and not create_pr:
        client.retrying(lambda: _ask_for_write_access(client, label), label)
    else:
        _refuse_weak_token(client, label, repo_exists=repo_exists)


def _ask_for_write_access(client: HubClient, label: str) -> None:
    with client.stream("GET", f"{client.api}/auth-check/write") as response:
        if response.status == 403:
            raise RefusedError(
                f"Your token may not write to {label}. Use one with write access, "
                "or open a pull request with create_pr (--create-pr)."
            )
        client.raise_for_status(response.status, response.headers, label)


def _refuse_weak_token(client: HubClient, label: str, *, repo_exists: bool) -> None:
    """Refuses a token that cannot create the repo or open a pull request, going by its role and owner."""
    with parsing_answer(label):
        user = client.call(f"{client.endpoint}/api/whoami-v2", label)
        role = user.get("auth", {}).get("accessToken", {}).get("role")
        own = {user["name"].lower(), *(organisation["name"].lower() for organisation in user.get("orgs", ()))}
    if role == "read":
        raise RefusedError(f"Your token is read-only, so it may not write to {label}. Use one with write access.")
    # A fine-grained token need not list its organisations; creating the repo settles that, still before any work.
    if not repo_exists and role != "fineGrained" and client.repo.partition("/")[0].lower() not in own:
        raise RefusedError(
            f"{label} does not exist, and your token can create repos only under {', '.join(sorted(own))}."
        )


def refuse_fixed_revision(client: HubClient, name: str, label: str) -> None:
    """Refuses a tag or a commit as the destination, to which the final commit would fail."""
    if name == "main" or name.startswith("refs/pr/"):
        return
    with parsing_answer(label):
        branches = [branch["name"] for branch in client.call(f"{client.api}/refs", label)["branches"]]
    if name not in branches:
        raise RefusedError(f"{label}: {name} is a tag or a commit, which cannot change. Name a branch.")


def refuse_bad_card(client: HubClient, card: ByteSource, label: str) -> None:
    """Refuses a model card whose metadata the Hub would reject at the final commit."""
    data = card.data if isinstance(card, MemorySource) else card.read(0, card.size)
    try:
        body = json.dumps({"content": data.decode(), "repoType": "model"}).encode()
    except UnicodeDecodeError:
        raise RefusedError(f"The Hub needs {CARD} as UTF-8, and the source's is not. Mend it first.") from None

    def attempt() -> None:
        url = f"{client.endpoint}/api/validate-yaml"
        headers = {"content-type": "application/json"}
        with client.stream("POST", url, headers, body) as response, parsing_answer(label):
            if response.status == 400:
                problems = some(str(item["message"]) for item in json.loads(response.read())["errors"])
                raise RefusedError(f"The Hub will not take the metadata of {CARD}: {problems}. Mend it first.")
            client.raise_for_status(response.status, response.headers, label)

    client.retrying(attempt, label)


def is_private(client: HubClient, label: str) -> bool | None:
    """Whether the client's repo is private. None if it does not exist, or the token may not see it."""
    try:
        with parsing_answer(label):
            return bool(client.call(client.api, label)["private"])
    except MissingRepoError:
        return None


def quota_warnings(client: HubClient, size: int, *, private_if_new: bool, label: str) -> list[str]:
    """Warns if `size` bytes go to a private repo, and may exceed a free account's quota."""
    if size <= FREE_PRIVATE_BYTES:
        return []
    private = is_private(client, label)
    remedy = "pass private=False (--no-private)" if private is None else "make the repo public"
    with parsing_answer(label):
        if not (private_if_new if private is None else private) or _has_paid_plan(client, label):
            return []
    return [
        f"{label} is private and will take {format_size(size)}, but a free account has "
        f"{format_size(FREE_PRIVATE_BYTES)} for all of its private repos. Unless the owner's plan has room, "
        f"the Hub will stop the upload on the way: {remedy}."
    ]


def _has_paid_plan(client: HubClient, label: str) -> bool:
    owner = client.repo.partition("/")[0].lower()
    user = client.call(f"{client.endpoint}/api/whoami-v2", label)
    accounts = [account for account in (user, *user.get("orgs", ())) if account["name"].lower() == owner]
    return any(account.get("isPro") or account.get("isEnterprise") or account.get("plan") for account in accounts)
