"""The routes."""

import time

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.requests import ClientDisconnect

from .chat_answer import ChatAnswer
from .chat_request import ChatRequest
from .errors import ApiError, disconnected, internal_error, too_large, unavailable
from .event_stream import event_stream
from .guard import Guard
from .image_answer import ImageAnswer
from .image_request import EditRequest, GenerationRequest
from .service import Service


def create_app(service: Service) -> FastAPI:
    body_bytes = service.options.limits.body_bytes
    # The guard refuses a body by its stated length. The second middleware is for one that states none.
    middleware = [Middleware(Guard, service.options), Middleware(RequestBodyLimitMiddleware, body_bytes)]
    app = FastAPI(openapi_url=None, middleware=middleware)
    _add_status_routes(app, service)
    _add_generating_routes(app, service)

    async def answer_error(request: Request, error: Exception) -> Response:
        refusal = _as_api_error(request, error, body_bytes)
        service.metrics.failures.labels(refusal.status).inc()
        return refusal.response

    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, answer_error)
    return app


def _add_status_routes(app: FastAPI, service: Service) -> None:
    backend = service.backend
    created = int(time.time())
    models = {}
    for name in (backend.name, *backend.adapters):
        models[name] = {"id": name, "object": "model", "created": created, "owned_by": "diffusers-unified"}

    @app.get("/health")
    async def health() -> Response:
        if service.scheduler.is_closed:
            raise unavailable()
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> Response:
        return JSONResponse({"object": "list", "data": list(models.values())})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        if name not in models:
            raise ApiError(f"No model is named {name!r:.80}. There are {list(models)}.", 404, code="model_not_found")
        return JSONResponse(models[name])


def _add_generating_routes(app: FastAPI, service: Service) -> None:
    """Each looks at the queue before it reads the body, so that a full server refuses at no cost."""

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        service.scheduler.check_queue()
        fields = await service.parse(ChatRequest.from_json, await request.body())
        answer = ChatAnswer(service, fields, await service.start(request, fields))
        return event_stream(answer.chunks(), service.metrics) if fields.stream else JSONResponse(await answer.whole())

    @app.post("/v1/images/generations")
    async def generate(request: Request) -> Response:
        service.scheduler.check_queue()
        fields = await service.parse(GenerationRequest.model_validate_json, await request.body())
        return await answer_with_images(request, fields)

    @app.post("/v1/images/edits")
    async def edit(request: Request) -> Response:
        service.scheduler.check_queue()
        entries = []
        async with request.form(max_part_size=service.options.limits.body_bytes) as form:
            for name, value in form.multi_items():
                entries.append((name, value if isinstance(value, str) else await value.read()))
        if not entries:
            raise ApiError("An edit is a form, with `image` and `prompt`. Send it as multipart/form-data.")
        return await answer_with_images(request, await service.parse(EditRequest.from_form, entries))

    async def answer_with_images(request: Request, fields: GenerationRequest) -> Response:
        answer = ImageAnswer(service, fields, await service.start(request, fields))
        return event_stream(answer.events(), service.metrics) if fields.stream else JSONResponse(await answer.whole())


def _as_api_error(request: Request, error: Exception, body_bytes: int) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return disconnected()
    if not isinstance(error, HTTPException):
        return internal_error()  # uvicorn logs it
    if error.status_code == 413:
        return too_large(body_bytes)
    message = f"{request.method} {request.url.path:.200}: {error.detail.removesuffix('.')}."
    if error.status_code == 404:
        message += (
            " Give an OpenAI client the base URL that ends in /v1. It can call /v1/chat/completions,"
            " /v1/images/generations, /v1/images/edits and /v1/models. For a web page, run `diffusers-unified app`."
        )
    return ApiError(message, error.status_code, headers=error.headers)
