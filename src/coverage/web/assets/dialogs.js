// Modal dialogs: signing in, and the write actions (waive, revoke and acknowledge).

import { getToken, postJson, setToken } from "./api.js";
import { h } from "./dom.js";
import { formatCount } from "./format.js";

const MAX_TEXT_CHARACTERS = 1000;

const renderRequiredInput = (label, name, attributes = {}) =>
  h("label", label, h("input", { name, required: true, ...attributes }));
const renderTokenInput = () =>
  renderRequiredInput("Token", "token", { type: "password", autocomplete: "off", pattern: "[!-~]+" });

/** `submitValues` receives the form's values by name. If it returns a message, the dialog stays open to show it. */
function openFormDialog(title, description, inputs, submitLabel, submitValues) {
  const errorElement = h("p.error", { role: "alert" });
  const renderCloseButton = (label) => h("button", { type: "button", onclick: () => dialog.close() }, label);

  async function handleSubmit(event) {
    event.preventDefault();
    event.submitter.disabled = true;
    try {
      const message = await submitValues(Object.fromEntries(new FormData(form)));
      if (!message) return dialog.close();
      form.replaceChildren(
        h("h2", title),
        h("p", { role: "status" }, message),
        h(".actions", renderCloseButton("Close")),
      );
      form.querySelector("button").focus();
    } catch (error) {
      errorElement.textContent = error.message;
      if (error.status === 401 && !form.elements.token) errorElement.before(renderTokenInput());
      event.submitter.disabled = false;
    }
  }
  function handleClose() {
    dialog.remove();
    dispatchEvent(new Event("dialogclosed"));
  }
  const actions = h(".actions", renderCloseButton("Cancel"), h("button.primary", submitLabel));
  const form = h(
    "form",
    { onsubmit: handleSubmit },
    h("h2", title),
    h("p.dim", description),
    inputs,
    errorElement,
    actions,
  );
  const dialog = h("dialog", { "aria-label": title, onclose: handleClose }, form);
  document.body.append(dialog);
  dialog.showModal();
}

export function openSignInDialog() {
  const description =
    "This server shows its ledger only to those who have its token. This tab keeps it until it is closed.";
  openFormDialog("Sign in", description, [renderTokenInput()], "Sign in", ({ token }) => setToken(token));
}

/** Prompts for a reason and an author, posts them with `body` to `path`, and shows `formatResult` of the response. */
function openActionDialog({ title, description, submitLabel, path, body, extraInputs = [], formatResult }) {
  const inputs = [
    renderRequiredInput("Reason", "reason", { maxlength: MAX_TEXT_CHARACTERS }),
    renderRequiredInput("Author", "author", { maxlength: MAX_TEXT_CHARACTERS, value: localStorage.getItem("author") }),
    extraInputs,
    !getToken() && renderTokenInput(),
  ];
  openFormDialog(title, description, inputs, submitLabel, async ({ token, ...values }) => {
    if (token) setToken(token);
    localStorage.setItem("author", values.author);
    return formatResult(await postJson(path, { ...body, ...values }));
  });
}

/** `state` is "granted" or "revoked". */
const formatWaiverResult = (result, state) =>
  result.known_at
    ? `Waiver ${result.number} is ${state}: ${formatCount(result.corrections, "correction")} appended.`
    : `Waiver ${result.number} is ${state}. It takes effect at the worker's next tick.`;

/** Returns a button that opens the dialog of `action`; or false if the server is read-only or `as_of` is set. */
function renderActionButton({ canWrite }, label, targetName, action) {
  const title = `${label} ${targetName}`;
  const handleClick = () => openActionDialog({ title, submitLabel: label, ...action });
  return canWrite && h("button.small", { type: "button", "aria-label": title, onclick: handleClick }, label);
}

/** `waiverFilter` has the fields of the request that say what is waived. */
export const renderWaiveButton = (context, targetName, waiverFilter) =>
  renderActionButton(context, "Waive", targetName, {
    description: "It moves from missing to waived, as a correction that names you and your reason.",
    path: "waivers",
    body: { policy: context.selection.policy, version: context.selection.version, ...waiverFilter },
    formatResult: (result) => formatWaiverResult(result, "granted"),
  });

export const renderRevokeButton = (context, waiverNumber) =>
  renderActionButton(context, "Revoke", `waiver ${waiverNumber}`, {
    description: "What it covers, and is still unknown, is missing again. That is another correction.",
    path: "revocations",
    body: { policy: context.selection.policy, version: context.selection.version, number: waiverNumber },
    formatResult: (result) => formatWaiverResult(result, "revoked"),
  });

export const renderAcknowledgeButton = (context, alertId) =>
  renderActionButton(context, "Acknowledge", `alert ${alertId}`, {
    description: "That silences it, and changes no assessment.",
    path: "acknowledgements",
    body: { policy: context.selection.policy, alert: alertId },
    extraInputs: [renderRequiredInput("For how long", "duration", { value: "24h" })],
    formatResult: () => "The alert is silenced.",
  });
