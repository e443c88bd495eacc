"""Creates the alert evaluator and the senders of a policy's webhooks."""

from collections import defaultdict

from ...ledger.db.connect import LedgerLocation
from ...policy import Policy
from ...query.alert_inputs import SCOPE_CONDITIONS
from .alertmanager import AlertmanagerSender
from .evaluator import AlertEvaluator, AlertRule
from .finding_and_flow_rules import evaluate_finding_alerts, evaluate_stale_flow_alerts
from .scope_rules import ScopeAlertRule
from .version_migration import AlertReconciler
from .webhook_client import WebhookClient
from .webhook_sender import BaseWebhookSender, RateLimiter, WebhookSender


def create_webhook_senders(policy: Policy, ledger: LedgerLocation) -> list[BaseWebhookSender]:
    """Returns a sender for each webhook. Raises `UsageError` for a bad URL, header or secret."""
    rate_limiter_by_url: dict[str, RateLimiter] = defaultdict(RateLimiter)
    senders: list[BaseWebhookSender] = []
    for webhook in policy.webhooks:
        client = WebhookClient(webhook)
        if webhook.format == "alertmanager":
            senders.append(AlertmanagerSender(ledger, webhook, client))
        else:
            senders.append(WebhookSender(ledger, webhook, client, rate_limiter_by_url[client.url]))
    return senders


def create_alert_evaluator(policy: Policy, ledger: LedgerLocation, senders: list[BaseWebhookSender]) -> AlertEvaluator:
    """Returns an evaluator with all alert rules, which notifies `senders` when an alert changes."""
    rules: list[AlertRule] = [
        AlertReconciler(),
        *(ScopeAlertRule(condition, policy, ledger) for condition in SCOPE_CONDITIONS),
        evaluate_finding_alerts,
        evaluate_stale_flow_alerts,
    ]
    return AlertEvaluator(ledger, policy.webhooks, rules, senders)
