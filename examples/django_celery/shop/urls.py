import json

from django.contrib.auth.decorators import login_required
from django.http import JsonResponse
from django.urls import path
from django.views.decorators.http import require_http_methods

from toolfleet_contracts import Actor

from .tools import get_client


@login_required
@require_http_methods(["PUT"])
def run_turn(request, conversation, turn):
    """Runs the calls in a model's response, and returns the model's next input. It is safe to repeat.

    In your own view the response comes from your call to the model, and not from the request.
    """
    actor = Actor(tenant="shop", id=str(request.user.pk))
    response = json.loads(request.body)
    done = get_client().run(response, actor=actor, conversation=f"{actor.id}/{conversation}", turn=turn)
    return JsonResponse({"outcome": done.outcome, "messages": done.messages()})


urlpatterns = [path("conversations/<slug:conversation>/turns/<slug:turn>", run_turn)]
