"""An S3 prefix, laid out as PREFIX/CHANNEL/VARIANT, with the pages that pip reads."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    PartialCredentialsError,
    ProfileNotFound,
)
from packaging.utils import canonicalize_name

from runner_agent.config.settings import Settings, stall_seconds
from runner_agent.config.values import build_variant, parse_cuda_version
from runner_agent.errors import InputError, KitError, MachineError
from runner_agent.wheels.publishing import AGAIN, Upload, check_address, conflict
from runner_agent.wheels.publishing.links import page_of, read_links

_PAGE = {"ContentType": "text/html", "CacheControl": "no-cache"}
_WORD = re.compile(r"[A-Za-z0-9][\w.-]*", re.ASCII)


class BucketOptions(NamedTuple):
    s3: str
    channel: str | None = None
    cuda: str | None = None
    endpoint_url: str | None = None


class Bucket:
    def __init__(self, options: BucketOptions, settings: Settings) -> None:
        if not (match := re.fullmatch(r"s3://([\w.-]+)/*(.*?)/*", options.s3)):
            raise InputError(f'"{options.s3}" is not a bucket', "write s3://BUCKET/PREFIX", "--s3")
        if not _WORD.fullmatch(options.channel or ""):
            raise InputError("--s3 needs a channel, in one word", "give --channel nightly, test or release")
        self._variant = options.cuda or ""
        if self._variant not in ("", "cpu"):
            self._variant = build_variant(parse_cuda_version(self._variant, "--cuda"))
        check_address(options.endpoint_url)
        self._bucket = match[1]
        self._channel = "/".join(filter(None, [match[2], options.channel]))
        config = Config(
            retries={"mode": "standard"},
            connect_timeout=stall_seconds(),
            read_timeout=stall_seconds(),
            request_checksum_calculation="when_required",  # not all servers know the others
        )
        with self._asking():
            verify = str(settings.ca_bundle or "") or None
            self._s3: Any = boto3.Session().client(
                "s3", endpoint_url=options.endpoint_url, config=config, verify=verify
            )
        self._knows_conditions = True
        for call in ("PutObject", "CompleteMultipartUpload"):  # upload_file takes no condition
            self._s3.meta.events.register(f"before-parameter-build.s3.{call}", self._spare_other_wheels)

    def place_of(self, upload: Upload) -> str:
        return f"s3://{self._bucket}/{self._folder(upload)}"

    def is_present(self, upload: Upload) -> bool:
        key = f"{self._folder(upload)}/{upload.path.name}"
        with self._asking():
            # A listing, unlike a HEAD, tells a missing file from a missing bucket.
            if key not in self._keys(key):
                return False
            if self._details(key)[0] != upload.sha256:
                raise conflict(upload, self.place_of(upload))
        return True

    def send(self, upload: Upload) -> bool:
        if self.is_present(upload):  # the earlier uploads may have taken long
            return False
        details = {"sha256": upload.sha256, "python": quote(upload.requires_python)}
        with self._asking():
            key = f"{self._folder(upload)}/{upload.path.name}"
            try:
                self._s3.upload_file(str(upload.path), self._bucket, key, ExtraArgs={"Metadata": details})
            except (ClientError, Boto3Error) as error:
                if self._knows_conditions and "(NotImplemented)" in str(error):
                    self._knows_conditions = False
                    return self.send(upload)
                if self.is_present(upload):  # another job was quicker, or a reply was lost
                    return False
                raise
        return True

    def finish(self, present: Sequence[Upload]) -> list[str]:
        """Jobs may publish side by side. Each writes the pages until it sees that no wheel came meanwhile."""
        with self._asking():
            for folder in dict.fromkeys(map(self._folder, present)):
                written = None
                while (names := self._wheels(folder)) != written:
                    self._write_pages(folder, names, {upload.path.name for upload in present})
                    written = names
        return []

    def _spare_other_wheels(self, params: dict[str, Any], **_: object) -> None:
        """Another job may have taken the name while this file was on its way."""
        if self._knows_conditions and params["Key"].endswith(".whl"):
            params["IfNoneMatch"] = "*"

    def _folder(self, upload: Upload) -> str:
        local = upload.name.version.local or ""
        own = "".join(re.findall(r"cu\d{3}|cpu", local)[:1])
        if own and self._variant not in ("", own):
            raise InputError(
                f"its version says {own}, and --cuda {self._variant}", "correct one", upload.path
            )
        if not (own or self._variant) and (local or upload.uses_cuda):
            raise InputError(
                "its version does not say which CUDA it is for", "give --cuda 12.6 or cpu", upload.path
            )
        return f"{self._channel}/{own or self._variant or 'cpu'}"

    def _keys(self, prefix: str) -> list[str]:
        pages = self._s3.get_paginator("list_objects_v2").paginate(
            Bucket=self._bucket, Prefix=prefix, Delimiter="/"
        )
        return [item["Key"] for page in pages for item in page.get("Contents", ())]

    def _wheels(self, folder: str) -> list[str]:
        return sorted(key.rpartition("/")[2] for key in self._keys(f"{folder}/") if key.endswith(".whl"))

    def _details(self, key: str) -> tuple[str, str]:
        """Its hash and its Requires-Python. One that another tool put there has to be read."""
        stored = {
            name.lower(): value
            for name, value in self._s3.head_object(Bucket=self._bucket, Key=key)["Metadata"].items()
        }
        if "sha256" not in stored:
            digest = hashlib.sha256()
            for chunk in self._s3.get_object(Bucket=self._bucket, Key=key)["Body"].iter_chunks(1 << 20):
                digest.update(chunk)
            stored["sha256"] = digest.hexdigest()
        return stored["sha256"], unquote(stored.get("python", ""))

    def _write_pages(self, folder: str, names: Sequence[str], new: set[str]) -> None:
        everything = f"{folder}/wheels.html"
        known = {}
        if everything in self._keys(everything):
            known = read_links(
                self._s3.get_object(Bucket=self._bucket, Key=everything)["Body"]
                .read()
                .decode(errors="replace")
            )
        links, projects = [], defaultdict(list)
        for name in names:
            if name in new or not (link := known.get(name)):
                digest, python = self._details(f"{folder}/{name}")
                link = {"href": f"{quote(name)}#sha256={digest}", "data-requires-python": python}
            links.append((name, link))
            projects[canonicalize_name(name.partition("-")[0])].append(
                (name, link | {"href": f"../{link['href']}"})
            )
        pages = {f"{folder}/{project}/": page_of(found) for project, found in projects.items()}
        pages[f"{folder}/"] = page_of((project, {"href": f"{quote(project)}/"}) for project in projects)
        # S3 itself looks a URL up as it is spelt, and a web site in front of it adds index.html.
        for key, page in (*pages.items(), *((f"{key}index.html", page) for key, page in pages.items())):
            self._s3.put_object(Bucket=self._bucket, Key=key, Body=page, **_PAGE)
        self._s3.put_object(Bucket=self._bucket, Key=everything, Body=page_of(links), **_PAGE)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        where = f"s3://{self._bucket}"
        try:
            yield
        except NoCredentialsError:
            raise KitError(
                "there are no AWS credentials", "set AWS_ACCESS_KEY_ID and its secret, or assume a role"
            ) from None
        except (PartialCredentialsError, ProfileNotFound) as error:
            raise InputError(str(error), "check the AWS_ variables, and ~/.aws") from None
        except (ClientError, Boto3Error) as error:
            raise KitError(
                str(error), f"see that it may list, read and write there, and {AGAIN}", where
            ) from None
        except BotoCoreError as error:
            raise MachineError(
                str(error), f"check the endpoint and the network, and {AGAIN}", where
            ) from None
        except ValueError as error:
            raise InputError(str(error), "check --endpoint-url", where) from None
