"""The stylesheets and the script: every file in `static/`. They need no session."""

from importlib.resources import files

from fastapi import APIRouter, HTTPException, Response

router = APIRouter()

_TYPES = {"css": "text/css", "js": "text/javascript"}
_FILES = {file.name: file.read_bytes() for file in (files(__package__) / "static").iterdir()}


@router.get("/static/{name}")
async def asset(name: str) -> Response:
    if name not in _FILES:
        raise HTTPException(404)
    return Response(_FILES[name], media_type=_TYPES[name.rpartition(".")[2]])
