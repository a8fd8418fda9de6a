"""The page's requests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from pydantic import BaseModel

from ...errors import TaxoscopeError, explain
from . import actions, pictures, views
from .actions import Change
from .desk import Desk
from .questions import subject_of
from .sorting import Sorting
from .views import Json


class Action(BaseModel):
    stamp: str
    kind: Literal["move", "confirm", "reject", "rename", "split", "apart", "place", "skip", "undo"]
    photos: list[int] = []
    seen: dict[int, str] = {}  # the categories that the page showed for photos
    staying: list[int] = []
    odd: list[int] = []  # tapped out of a group
    names: list[str] = []  # of the categories, or of the node, that it is about
    to: str | None = None
    entry: int = 0


def _decide(action: Action, sorting: Sorting) -> Change:
    if not all(0 <= image < len(sorting.category) for image in (*action.photos, *action.staying, *action.odd)):
        raise TaxoscopeError("This run has no such photo.")
    if any(action.seen.get(image, name := sorting.names[sorting.category[image]]) != name for image in action.photos):
        raise TaxoscopeError("Some of these photos have been moved in another tab. Look again, and repeat it.")
    if not (chosen := [image for image in action.photos if sorting.round.trained_on[image]]) and action.photos:
        raise TaxoscopeError("Photos in the test folder are only scored. Correct their labels in that folder.")
    match action.kind, chosen, action.names, action.to:
        case "move", [_, *_] as photos, _, to:
            return actions.move(sorting, photos, to, action.odd)
        case "confirm", [_, *_] as photos, _, _:
            return actions.confirm(sorting, photos)
        case "reject", [_, *_] as photos, _, _:
            return actions.reject(sorting, photos)
        case "rename", _, [old], str(to):
            return actions.rename(sorting, old, to)
        case "split", [_, *_] as photos, [old], to:
            return actions.split(sorting, old, photos, action.staying, to)
        case "apart", _, [_, _] as names, _:
            return actions.keep_apart(sorting, names)
        case "place", _, [node], str(to):
            return actions.place(sorting, node, to)
        case "skip", photos, names, _:
            numbers = [actions.number_of(sorting, name) for name in names]
            return Change("Passed over a question", asked=subject_of(sorting, photos, numbers))
    raise TaxoscopeError(f"That {action.kind} lacks its photos or names.")


def make_app(desk: Desk, page: str) -> FastAPI:
    app, lock = FastAPI(openapi_url=None), threading.Lock()

    @contextmanager
    def fresh() -> Iterator[None]:
        with lock:
            desk.refresh()
            yield

    def require_photo(stamp: str, image: int) -> None:
        if stamp != desk.stamp or not 0 <= image < len(desk.sorting.category):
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
            return views.overview(desk)

    @app.get("/photos")
    def photos(
        category: str | None = None, view: str = "", start: int = Query(0, ge=0), count: int = Query(views.PAGE, ge=0)
    ) -> Json:
        with fresh():
            ids = views.listed(desk, category, view)
            return {"ids": ids.tolist(), "photos": views.tiles(desk.sorting, ids[start : start + count])}

    @app.get("/questions")
    def questions() -> list[Json]:
        with fresh():
            return views.questions(desk)

    @app.get("/parts")
    def parts(category: str) -> Json:
        with fresh():
            return views.parts(desk.sorting, category)

    @app.get("/details/{stamp}/{image}")
    def details(stamp: str, image: int) -> Json:
        with fresh():
            require_photo(stamp, image)
            return views.details(desk, image)

    @app.get("/picture/{stamp}/{image}")
    def picture(stamp: str, image: int, full: bool = False) -> Response:
        with lock:
            require_photo(stamp, image)
            shards, round = desk.shards, desk.sorting.round
        content = pictures.full_size(desk.folder, shards, round, image) if full else pictures.tile(shards, image)
        kind = "image/png" if content.startswith(b"\x89PNG") else "image/jpeg"
        return Response(content, media_type=kind, headers={"Cache-Control": "private, max-age=86400"})

    @app.post("/action")
    def act(action: Action) -> Json:
        with lock:
            if action.kind == "undo":
                return desk.undo(action.stamp, action.entry)
            return desk.act(action.stamp, lambda sorting: _decide(action, sorting))

    @app.post("/update")
    def update() -> Json:
        with lock:
            desk.start_update()
            return {}

    return app
