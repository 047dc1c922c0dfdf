"""All of the console's routes. Each page has a module of its own."""

from fastapi import APIRouter

from toolfleet_workers.server.console import (
    assets,
    bulk_page,
    call_page,
    conversation_page,
    decisions,
    edit_page,
    oidc,
    overview_page,
    review_page,
    search_page,
    signing_in,
    signing_out,
    turn_page,
    worklist_pages,
)

BEHIND_SIGN_IN = (
    overview_page,
    search_page,
    worklist_pages,
    review_page,
    call_page,
    decisions,
    edit_page,
    turn_page,
    conversation_page,
    bulk_page,
    signing_out,
)

router = APIRouter()
router.include_router(assets.router)
router.include_router(signing_in.router)
router.include_router(oidc.router)
for module in BEHIND_SIGN_IN:
    router.include_router(module.router)
