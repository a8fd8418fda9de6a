"""The page's requests."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Literal

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import BaseModel

from ...errors import TaxoscopeError, explain
from ..annotations.events import Event
from ..annotations.replay import Assignments
from . import actions, pictures, views
from .actions import Change
from .questions import subject_of
from .session import ReviewSession
from .views import Json


class Action(BaseModel):
    stamp: str
    kind: Literal["move", "confirm", "reject", "rename", "accept", "split", "apart", "place", "skip", "undo", "redo"]
    photos: list[int] = []
    staying: list[int] = []
    odd: list[int] = []  # tapped out of a group
    names: list[str] = []  # of the categories, or of the node, that it is about
    to: str | None = None
    entry: int = 0


class UpdateRequest(BaseModel):
    skip_bad: bool = False


def _decide(action: Action, current: Assignments, seen: Assignments) -> Change:
    """`seen` is the answer that the page showed."""
    involved = [*action.photos, *action.staying, *action.odd]
    if not all(0 <= image < len(current.category) for image in involved):
        raise TaxoscopeError("This run has no such photo.")
    actions.require_unchanged(current, seen, involved, [*action.names, *filter(None, [action.to])])
    if not (chosen := [image for image in action.photos if current.round.trained_on[image]]) and action.photos:
        raise TaxoscopeError("Photos in the test folder are only scored. Correct their labels in that folder.")
    match action.kind, chosen, action.names, action.to:
        case "undo", _, _, _:
            return actions.undo(current, action.entry)
        case "redo", _, _, _:
            return actions.redo(current, action.entry)
        case "move", [_, *_] as photos, _, to:
            return actions.move(current, photos, to, action.odd)
        case "confirm", [_, *_] as photos, _, _:
            return actions.confirm(current, photos)
        case "reject", [_, *_] as photos, _, _:
            return actions.reject(current, photos)
        case "rename" | "accept", _, [old], str(to):
            actions.require_unmerged(current, seen, old, to)
            return (actions.rename if action.kind == "rename" else actions.accept)(current, old, to)
        case "split", [_, *_] as photos, [old], to:
            return actions.split(current, old, photos, action.staying, to)
        case "apart", _, [_, _] as names, _:
            return actions.keep_apart(current, names)
        case "place", _, [node], str(to):
            return actions.place(current, node, to)
        case "skip", photos, names, _:
            numbers = [actions.number_of(current, name) for name in names]
            return Change(Event(text="Passed over a question", asked=subject_of(current, photos, numbers)))
    raise TaxoscopeError(f"That {action.kind} lacks its photos or names.")


def make_app(session: ReviewSession, page: str) -> FastAPI:
    @asynccontextmanager
    async def serving(_: FastAPI) -> AsyncIterator[None]:
        yield
        session.close()

    app, lock = FastAPI(openapi_url=None, lifespan=serving), session.lock

    @contextmanager
    def fresh() -> Iterator[None]:
        with lock:
            session.refresh()
            yield

    def require_photo(stamp: str, image: int) -> None:
        if stamp.partition(".")[0] != session.pictures or not 0 <= image < len(session.current.category):
            raise HTTPException(404, "This round has no such photo.")

    @app.exception_handler(TaxoscopeError)
    @app.exception_handler(OSError)
    def refuse(_: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(explain(error) if isinstance(error, OSError) else error)}, 409)

    @app.get("/")
    def home() -> Response:
        return HTMLResponse(page)

    @app.get("/overview")
    def overview() -> Json:
        with fresh():
            return views.overview(session)

    @app.get("/photos")
    def photos(
        category: str | None = None, view: str = "", start: int = Query(0, ge=0), count: int = Query(views.PAGE, ge=0)
    ) -> Json:
        with fresh():
            ids = views.listed(session, category, view)
            tiles = views.tiles(session.current, ids[start : start + count])
            if view == "changed":
                tiles = [tile | {"was": session.changed[tile["id"]]} for tile in tiles]
            return {"ids": ids.tolist(), "photos": tiles}

    @app.get("/questions")
    def questions() -> list[Json]:
        with fresh():
            return views.questions(session)

    @app.get("/parts")
    def parts(category: str) -> Json:
        with fresh():
            return views.parts(session.current, category)

    @app.get("/details/{stamp}/{image}")
    def details(stamp: str, image: int) -> Json:
        with fresh():
            require_photo(stamp, image)
            return views.details(session, image)

    @app.get("/picture/{stamp}/{image}")
    def picture(stamp: str, image: int, full: bool = False) -> Response:
        with lock:
            require_photo(stamp, image)
            shards, current = session.shards, session.current
        content = pictures.full_size(session.folder, shards, current, image) if full else pictures.tile(shards, image)
        kind = "image/png" if content.startswith(b"\x89PNG") else "image/jpeg"
        return Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=86400"})

    @app.post("/action")
    def act(action: Action) -> Json:
        with lock:
            return session.act(action.stamp, partial(_decide, action))

    @app.post("/update")
    def update(request: UpdateRequest) -> Json:
        with lock:
            session.start_update(request.skip_bad)
            return {}

    return app
