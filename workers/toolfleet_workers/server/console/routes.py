"""All of the console's routes. Each page has a module of its own."""

from fastapi import APIRouter

from toolfleet_workers.server.console import (
    assets,
    bulk_page,
    call_page,
    conversation_page,
    decisions,
    review_page,
    search_page,
    signing_in,
    signing_out,
    turn_page,
    worklist_pages,
)

router = APIRouter()
router.include_router(assets.router)
router.include_router(signing_in.router)
router.include_router(signing_out.router)
router.include_router(search_page.router)
for module in (worklist_pages, review_page, call_page, decisions, turn_page, conversation_page, bulk_page):
    router.include_router(module.router)
