"""All of the console's routes. Each page has a module of its own."""

from fastapi import APIRouter

from toolfleet_workers.server.console import assets, pages, search_page, signing_in, signing_out

router = APIRouter()
router.include_router(assets.router)
router.include_router(signing_in.router)
router.include_router(signing_out.router)
router.include_router(search_page.router)
router.include_router(pages.router)
