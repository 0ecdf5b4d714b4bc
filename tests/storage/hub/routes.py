"""The routes of the loopback Hub. Each takes the Hub, the request and the parts of its path."""

import base64
import fnmatch
import hashlib
import json
import os
import re
import time
from dataclasses import dataclass, field

from tests.storage.hub import xet_store
from tests.storage.hub.repos import Blob, PullRequest, Repo, is_large

TOKEN, READ_TOKEN, XET_TOKEN = "loopback-write-secret", "loopback-read-secret", "loopback-xet-secret"
SIGNATURE = "signed-secret"
"""Part of every signed address."""
USER = "me"

HUB, CDN = [], []
_REPO = r"([^/]+/[^/]+)"
_API = f"/api/models/{_REPO}"


@dataclass
class Answer:
    status: int = 200
    body: object = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    span: tuple | None = None


class Refusal(Exception):
    def __init__(self, status, message, code=None, **body):
        headers = {"x-error-message": message, "content-type": "application/json"}
        self.answer = Answer(status, {"error": message, **body}, headers | ({"x-error-code": code} if code else {}))


def route(table, methods, pattern):
    def register(function):
        table.append((methods.split(), pattern, function))
        return function

    return register


def unknown(hub, request):
    return Answer(404)


def _repo(hub, request, name, *, write=False):
    if name in hub.renamed:
        moved = Refusal(307, "moved")
        query = "&".join(f"{key}={value}" for key, value in request.query.items())
        moved.answer.headers["location"] = f"{request.path.replace(name, hub.renamed[name])}?{query}"
        raise moved
    if request.token not in ("", TOKEN, READ_TOKEN):
        raise Refusal(401, "Invalid credentials in Authorization header")
    repo = hub.repos.get(name)
    if repo is None or (repo.private and not request.token):
        raise Refusal(404 if request.token else 401, "Repository not found", "RepoNotFound")
    if write and (request.token != TOKEN or not (name.startswith(f"{USER}/") or "create_pr" in request.query)):
        raise Refusal(403, "You have no write access")
    return repo


def _commit(repo, revision):
    if not (commit := repo.resolve(revision)):
        raise Refusal(404, "Revision not found", "RevisionNotFound")
    return commit


def _sign(hub, path, grant):
    key = f"{SIGNATURE}-{os.urandom(8).hex()}"
    hub.grants[key] = grant
    return f"{hub.cdn}{path}?Signature={key}"


def _granted(hub, request):
    if request.query.get("Signature") not in hub.grants:
        raise Refusal(403, "Request has expired")
    return hub.grants[request.query["Signature"]]


def _content(request, blob, headers):
    if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", ""))):
        return Answer(200, blob, headers)
    start, stop = int(match[1]), min(int(match[2] or blob.size) + 1, blob.size)
    if start >= stop:
        return Answer(416)
    return Answer(206, blob, headers | {"content-range": f"bytes {start}-{stop - 1}/{blob.size}"}, (start, stop))


@route(HUB, "GET", "/api/whoami-v2")
def whoami(hub, request):
    if request.token not in (TOKEN, READ_TOKEN):
        raise Refusal(401, "Invalid credentials in Authorization header")
    role = "write" if request.token == TOKEN else "read"
    return Answer(body={"name": USER, "orgs": [], "auth": {"accessToken": {"role": role}}} | hub.account)


@route(HUB, "GET", f"{_API}/auth-check/write")
def auth_check(hub, request, name):
    _repo(hub, request, name, write=True)
    return Answer()


@route(HUB, "POST", "/api/repos/create")
def create_repo(hub, request):
    settings = request.json()
    name = f"{settings['organization']}/{settings['name']}"
    if request.token != TOKEN or settings["organization"] != USER:
        raise Refusal(403, "You may not create a repo here")
    if name in hub.repos:
        raise Refusal(409, "You already created this repo", url=f"{hub.url}/{name}")
    hub.repos[name] = Repo(private=bool(settings.get("private")) or settings.get("visibility") == "private")
    hub.add(name, {".gitattributes": b"*.safetensors filter=lfs diff=lfs merge=lfs -text\n"})
    return Answer(body={"url": f"{hub.url}/{name}"})


@route(HUB, "POST", "/api/validate-yaml")
def validate_yaml(hub, request):
    if "license: not-a-licence" in request.json()["content"]:
        raise Refusal(400, "Invalid metadata", errors=[{"message": '"license" must be a known one'}])
    return Answer(body={"errors": [], "warnings": []})


@route(HUB, "GET", f"{_API}(?:/revision/([^/]+))?")
def info(hub, request, name, revision):
    repo = _repo(hub, request, name)
    commit = _commit(repo, revision or "main")
    siblings = [{"rfilename": path} for path in repo.commits[commit]]
    return Answer(body={"id": name, "sha": commit, "private": repo.private, "siblings": siblings})


@route(HUB, "GET", f"{_API}/refs")
def refs(hub, request, name):
    repo = _repo(hub, request, name)
    branches, tags = ([{"name": name} for name in names] for names in (repo.branches, repo.tags))
    pulls = [{"ref": ref, "targetCommit": head} for ref, head in repo.branches.items() if ref.startswith("refs/pr/")]
    asked = {"pullRequests": pulls} if "include_prs" in request.query else {}
    return Answer(body={"branches": branches, "tags": tags, "converts": [], **asked})


@route(HUB, "POST DELETE", f"{_API}/branch/([^/]+)")
def branch(hub, request, name, branch_name):
    repo = _repo(hub, request, name, write=True)
    if request.method == "DELETE":
        del repo.branches[branch_name]
    elif branch_name in repo.branches:
        raise Refusal(409, "Reference already exists")
    else:
        repo.branches[branch_name] = _commit(repo, request.json().get("startingPoint", "main"))
    return Answer()


@route(HUB, "GET", f"{_API}/tree/([^/]+)(/.*)?")
def tree(hub, request, name, revision, folder):
    repo = _repo(hub, request, name)
    files = sorted(repo.commits[_commit(repo, revision)].items())
    files = [(path, blob) for path, blob in files if f"/{path}".startswith(folder)]
    start = int(request.query.get("cursor", 0))
    entries = [
        {"type": "file", "path": path, "size": blob.size, "oid": blob.git_hash}
        | ({"lfs": {"oid": blob.sha256, "size": blob.size, "pointerSize": 134}} if blob.large else {})
        | ({"xetHash": blob.sha256[::-1]} if blob.large else {})
        for path, blob in files[start : start + hub.page_size]
    ]
    following = f'<{hub.url}{request.path}?recursive=true&cursor={start + hub.page_size}>; rel="next"'
    return Answer(body=entries, headers={"link": following} if start + hub.page_size < len(files) else {})


@route(HUB, "GET HEAD", f"/{_REPO}/resolve/([^/]+)/(.+)")
def resolve(hub, request, name, revision, path):
    repo = _repo(hub, request, name)
    if repo.gated and request.token != TOKEN:
        raise Refusal(403 if request.token else 401, "Access is restricted", "GatedRepo")
    commit = _commit(repo, revision)
    if not (blob := repo.commits[commit].get(path)):
        raise Refusal(404, "Entry not found", "EntryNotFound")
    headers = {"x-repo-commit": commit, "etag": f'"{blob.git_hash}"'}
    if not blob.large:
        return _content(request, blob, headers)
    location = _sign(hub, f"/files/{blob.sha256}", (blob, request.headers.get("range")))
    return Answer(
        302, b"", headers | {"location": location, "x-linked-etag": f'"{blob.sha256}"', "x-linked-size": blob.size}
    )


@route(CDN, "GET HEAD", "/files/[^/]+")
def download(hub, request):
    blob, signed_range = _granted(hub, request)
    if signed_range not in (None, request.headers.get("range")):
        raise Refusal(403, "Signed for another range")
    if blob.size > 50 * 10**9 and "range" not in request.headers:
        return Answer(400)
    return _content(request, blob, {})


@route(HUB, "POST", f"{_API}/preupload/([^/]+)")
def preupload(hub, request, name, revision):
    repo = _repo(hub, request, name, write=True)
    present = repo.commits[_commit(repo, revision)]
    rules = request.json().get("gitIgnore") or (present[".gitignore"].data.decode() if ".gitignore" in present else "")
    answers = []
    for file in request.json()["files"]:
        path, blob = file["path"], present.get(file["path"])
        large = is_large(path, file["size"]) or b"\0" in base64.b64decode(file["sample"])
        ignored = any(fnmatch.fnmatch(path, rule) for rule in rules.splitlines())
        oid = blob and (blob.sha256 if blob.large else blob.git_hash)
        answers.append({"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": ignored, "oid": oid})
    return Answer(body={"files": answers})


@route(HUB, "POST", rf"/{_REPO}\.git/info/lfs/objects/batch")
def lfs_batch(hub, request, name):
    repo, objects = _repo(hub, request, name), request.json()["objects"]
    _refuse_over_quota(hub, repo)
    for item in (item for item in objects if item["oid"] not in repo.objects):
        oid, count = item["oid"], -(-item["size"] // hub.part_size)
        upload = {"href": _sign(hub, f"/parts/{oid}/0", (repo, item["size"]))}
        if count > 1:
            parts = {str(number): _sign(hub, f"/parts/{oid}/{number}", None) for number in range(1, count + 1)}
            upload = {
                "href": _sign(hub, f"/complete/{oid}", (repo, item["size"])),
                "header": {"chunk_size": str(hub.part_size), **parts},
            }
        item["actions"] = {"upload": upload, "verify": {"href": f"{hub.url}/{name}.git/info/lfs/objects/verify"}}
    return Answer(body={"transfer": "basic", "objects": objects})


def _refuse_over_quota(hub, repo):
    used = sum(blob.size for blob in repo.objects.values())
    if repo.private and hub.private_quota is not None and used > hub.private_quota:
        raise Refusal(403, "Private repository storage limit reached, please upgrade your plan")


def _store(hub, repo, sha256, size, pieces):
    data = None if hub.discard else b"".join(pieces)
    if not hub.discard and (len(data), hashlib.sha256(data).hexdigest()) != (size, sha256):
        raise Refusal(400, "The content does not match its hash")
    repo.objects[sha256] = Blob(data, large=True, size=size, sha256=sha256)


@route(CDN, "PUT", r"/parts/([^/]+)/(\d+)")
def put_part(hub, request, oid, number):
    if whole := _granted(hub, request):
        _store(hub, whole[0], oid, whole[1], [request.body])
    hub.parts[oid, number] = request.body
    return Answer(headers={"etag": f'"{number}"'})


@route(CDN, "POST", "/complete/([^/]+)")
def complete(hub, request, oid):
    repo, size = _granted(hub, request)
    _store(hub, repo, oid, size, [hub.parts[oid, part["etag"].strip('"')] for part in request.json()["parts"]])
    return Answer()


@route(HUB, "POST", rf"/{_REPO}\.git/info/lfs/objects/verify")
def lfs_verify(hub, request, name):
    return Answer(200 if request.json()["oid"] in _repo(hub, request, name).objects else 404)


@route(HUB, "POST", f"{_API}/lfs-files/duplicate")
def duplicate(hub, request, name):
    source, target = _repo(hub, request, name), _repo(hub, request, request.json()["target"]["name"])
    hashes = [file["sha256"] for file in request.json()["files"]]
    if not hub.copies_between_repos:
        return Answer(body={"failed": [{"sha256": sha256, "error": "Another region"} for sha256 in hashes]})
    target.objects |= {sha256: source.objects[sha256] for sha256 in hashes}
    return Answer(body={"failed": []})


@route(HUB, "POST", f"{_API}/commit/([^/]+)")
def commit(hub, request, name, revision):
    repo = _repo(hub, request, name, write=not revision.startswith("refs/pr/"))
    header, *lines = map(json.loads, request.body.splitlines())
    head = _commit(repo, revision)
    parent = header["value"].get("parentCommit", head)
    if "create_pr" in request.query and not repo.takes_pull_requests:
        raise Refusal(403, "Discussions are disabled for this repo")
    if parent != head and "create_pr" not in request.query:
        raise Refusal(412, "A commit has happened since")
    if len(lines) > (hub.most_files_in_commit or len(lines)):
        raise Refusal(413, "Too many files in one commit")
    files = dict(repo.commits[parent])
    for line in lines:
        kind, value = line["key"], line["value"]
        if kind == "file":
            files[value["path"]] = Blob(base64.b64decode(value["content"]), large=False)
        elif kind == "lfsFile":
            blob = repo.objects.get(value["oid"])
            if blob is None or blob.size != value.get("size", blob.size):
                raise Refusal(400, "An LFS pointer pointed to a file that does not exist")
            files[value["path"]] = blob
        elif files.pop(value["path"], None) is None:
            raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
    number = "create_pr" in request.query and 1 + sum(branch.startswith("refs/pr/") for branch in repo.branches)
    new = repo.commit(f"refs/pr/{number}" if number else revision, files, header["value"]["summary"])
    if number:
        repo.pull_requests[number] = PullRequest(header["value"]["summary"], revision, parent)
    pull_request = f"{hub.url}/{name}/discussions/{number}" if number else None
    return Answer(
        body={"commitUrl": f"{hub.url}/{name}/commit/{new}", "commitOid": new, "pullRequestUrl": pull_request}
    )


def _pull_request(repo, number):
    if int(number) not in repo.pull_requests:
        raise Refusal(404, "No such discussion")
    return repo.pull_requests[int(number)]


def _event(kind, **data):
    return {"id": "1", "type": kind, "createdAt": "2026-01-01T00:00:00.000Z", "data": data}


@route(HUB, "GET", rf"{_API}/discussions/(\d+)")
def discussion(hub, request, name, number):
    return Answer(body={"status": _pull_request(_repo(hub, request, name), number).status})


@route(HUB, "POST", rf"{_API}/discussions/(\d+)/(title|status)")
def edit_discussion(hub, request, name, number, what):
    pull_request = _pull_request(_repo(hub, request, name), number)
    value = request.json()[what]
    setattr(pull_request, what, value)
    title = _event("title-change", **{"from": "", "to": value})
    return Answer(body={"newTitle": title, "newStatus": _event("status-change", status=value)})


@route(HUB, "POST", rf"{_API}/discussions/(\d+)/merge")
def merge(hub, request, name, number):
    """As Git merges files that it cannot join line by line."""
    repo = _repo(hub, request, name, write=True)
    pull_request = _pull_request(repo, number)
    if pull_request.status != "open":
        raise Refusal(400, "The pull request is not open")
    revisions = pull_request.base, pull_request.target, f"refs/pr/{number}"
    base, ours, theirs = (repo.commits[repo.resolve(revision)] for revision in revisions)
    files = {}
    for path in {*ours, *theirs}:
        old, left, right = (tree[path].sha256 if path in tree else None for tree in (base, ours, theirs))
        if len({old, left, right}) == 3:
            raise Refusal(400, "There are merge conflicts")
        if blob := (ours if right == old else theirs).get(path):
            files[path] = blob
    repo.commit(pull_request.target, files, pull_request.title)
    pull_request.status = "merged"
    return Answer()


@route(HUB, "GET", f"{_API}/xet-write-token/([^/]+)")
def xet_token(hub, request, name, revision):
    repo = _repo(hub, request, name, write=True)
    _refuse_over_quota(hub, repo)
    _commit(repo, "main" if "create_pr" in request.query else revision)  # For those, the library sends "None".
    token, expiry = f"{XET_TOKEN}:{name}", int(time.time()) + 3600
    headers = {"x-xet-cas-url": hub.cdn, "x-xet-access-token": token, "x-xet-token-expiration": expiry}
    return Answer(body={"casUrl": hub.cdn, "accessToken": token, "exp": expiry}, headers=headers)


def _xet_repo(hub, request):
    if not request.token.startswith(XET_TOKEN):
        raise Refusal(401, "Not a Xet token")
    return hub.repos[request.token.partition(":")[2]]


@route(CDN, "POST", "/v1/xorbs/default/([^/]+)")
def put_xorb(hub, request, xorb):
    _xet_repo(hub, request)
    hub.xorbs[xorb] = [] if hub.discard else xet_store.chunks_of(request.body)
    return Answer(body={"was_inserted": True})


@route(CDN, "POST", "(?:/v1)?/shards")
def put_shard(hub, request):
    repo = _xet_repo(hub, request)
    for file in xet_store.files_of(request.body):
        if any(xorb not in hub.xorbs for xorb, *_ in file.terms):
            raise Refusal(400, "The shard names a xorb that is missing")
        pieces = [chunk for xorb, _, start, stop in file.terms for chunk in hub.xorbs[xorb][start:stop]]
        _store(hub, repo, file.sha256, sum(term[1] for term in file.terms), pieces)
        hub.xet_files[file.hash] = file.sha256
    return Answer(body={"result": 1})


@route(CDN, "GET", "/v1/reconstructions/([^/]+)")
def reconstruction(hub, request, file_hash):
    return Answer(200 if hub.xet_files.get(file_hash) in _xet_repo(hub, request).objects else 404)
