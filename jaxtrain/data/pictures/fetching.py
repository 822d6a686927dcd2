"""Opens the file of a picture: on this host, in an object store, on the hub or on the web."""

import http.client
import io
import re
import stat
import time
import urllib.request
from pathlib import Path
from typing import BinaryIO
from urllib.error import HTTPError
from urllib.parse import quote

from jaxtrain.core.errors import RunError
from jaxtrain.core.object_stores import explain_store_errors, filesystem
from jaxtrain.data.failures import cause_of
from jaxtrain.data.pictures.reference import PictureOptions, PictureRef

_TIMEOUT_SECONDS = 20
"""How long a server may be silent."""
_DOWNLOAD_SECONDS = 120
_DOWNLOAD_BYTES = 2**27
_PAUSES = (1.0, 4.0)
"""The seconds before each further try of a download."""
_MAY_PASS = (408, 429, 500, 502, 503, 504)
_HUB_FILE = re.compile(r"hf://datasets/([^/]+/[^/@]+)(?:@([^/]+))?/(.+)", re.S)
_MISSING = (
    "is missing; correct its path, or set data.image_folder to the folder that paths are "
    "relative to"
)


def read_bytes(ref: PictureRef, options: PictureOptions) -> bytes:
    """The content of a picture's file. One at a URL is downloaded at each call."""
    with open_file(ref, options) as file:
        try:
            return file.read()
        except OSError as error:
            raise ref.error(f"cannot be read: {error.strerror}") from None


def open_file(ref: PictureRef, options: PictureOptions) -> BinaryIO:
    if isinstance(source := ref.source, bytes):
        return io.BytesIO(source)
    if isinstance(source, Path):
        return _open_local(source, ref)
    if ref.is_on_the_web:
        check_allowed(ref, options)
        return io.BytesIO(_download(source, ref))
    if source.startswith("hf://"):
        return _open_local(_from_hub(source, ref), ref)
    with explain_store_errors("read", source):
        try:
            return io.BytesIO(filesystem(source).cat_file(source))
        except FileNotFoundError:
            pass
    raise ref.error(_MISSING)


def check_allowed(ref: PictureRef, options: PictureOptions) -> None:
    if ref.is_on_the_web and not options.image_urls:
        raise ref.error("is at a URL; set data.image_urls=true to fetch it, or give a path")


def _open_local(path: Path, ref: PictureRef) -> BinaryIO:
    try:
        # Opening a pipe waits for its writer, and a device may never end.
        if not stat.S_ISREG(mode := path.stat().st_mode):
            kind = "a folder" if stat.S_ISDIR(mode) else "a pipe, a socket or a device"
            raise ref.error(f"is {kind}; give the path of a picture's file")
        return path.open("rb")
    except (FileNotFoundError, NotADirectoryError):
        raise ref.error(_MISSING) from None
    except (OSError, ValueError) as error:
        raise ref.error(f"cannot be read: {getattr(error, 'strerror', error)}") from None


def _from_hub(url: str, ref: PictureRef) -> Path:
    import huggingface_hub
    from huggingface_hub import errors

    if not (found := _HUB_FILE.fullmatch(url)):
        raise ref.error("must be like hf://datasets/OWNER/NAME/PATH; correct data.image_folder")
    name, revision, path = found.groups()
    try:
        return Path(
            huggingface_hub.hf_hub_download(name, path, repo_type="dataset", revision=revision)
        )
    except Exception as error:  # The library passes on those of its HTTP client.
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_offline:
            raise ref.error(f"{_MISSING}. Unpack an archive of pictures first") from None
        # An outage must not pass for a broken record, which could be skipped.
        raise RunError(str(ref.error(f"cannot be had from the hub: {cause_of(error)}"))) from None


def _download(url: str, ref: PictureRef) -> bytes:
    for pause in (*_PAUSES, None):
        try:
            return _get(url, ref)
        except HTTPError as error:
            error.close()
            cause, may_pass = f"HTTP {error.code}", error.code in _MAY_PASS
        except (ValueError, http.client.InvalidURL):  # Its text may have the URL's secrets.
            cause, may_pass = "it is no valid URL", False
        except (OSError, http.client.HTTPException) as error:
            cause, may_pass = cause_of(error), True
        if pause is None or not may_pass:
            break
        time.sleep(pause)
    raise ref.error(f"cannot be fetched ({cause}); correct the URL, or remove the record")


def _get(url: str, ref: PictureRef) -> bytes:
    # Without the handlers of other schemes, a redirect cannot lead to one.
    opener = urllib.request.OpenerDirector()
    for handler in (
        *(urllib.request.ProxyHandler, urllib.request.UnknownHandler),
        *(urllib.request.HTTPHandler, urllib.request.HTTPSHandler),
        *(urllib.request.HTTPDefaultErrorHandler, urllib.request.HTTPRedirectHandler),
        urllib.request.HTTPErrorProcessor,
    ):
        opener.add_handler(handler())
    escaped = quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(escaped, headers={"User-Agent": "jaxtrain"})
    content, deadline = bytearray(), time.monotonic() + _DOWNLOAD_SECONDS
    with opener.open(request, timeout=_TIMEOUT_SECONDS) as reply:
        while len(content) + (reply.length or 0) <= _DOWNLOAD_BYTES:
            if time.monotonic() > deadline:
                raise TimeoutError(f"it took more than {_DOWNLOAD_SECONDS} s")
            if chunk := reply.read1(2**16):
                content += chunk
            elif reply.length:
                raise ConnectionError("the reply broke off")
            else:
                return bytes(content)
    raise ref.error(f"is over {_DOWNLOAD_BYTES:,} bytes; download it yourself, and give its path")
