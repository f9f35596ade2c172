// The choice of a stage and of a device.

/** What a device must hold, beside its capacity. Unlike a chart, it is to scale however far apart they are. */
function gauge(device) {
  const mapped = device.peak_bytes > device.allocator_bytes; // weights in a file count only once they are read
  const parts = [
    ["live", mapped ? "resident tensors" : "tensors", mapped ? device.allocator_bytes : device.peak_bytes],
    ["overhead", "op order and allocator", device.allocator_bytes - device.peak_bytes],
    ["reserve", device.kind === "gpu" ? "driver and runtime" : "the process itself", device.reserve_bytes],
  ].filter(([, , size]) => size > 0n);
  const whole = larger(device.required_bytes, device.capacity_bytes ?? 0n);
  const share = (size) => percent(ratio(size, whole));
  const bar = element("span", { class: "gauge" });
  for (const [color, , size] of parts) {
    bar.append(styled(element("i", {}), { width: share(size), background: `var(--${color})` }));
  }
  if (device.capacity_bytes !== undefined) {
    const limit = element("i", { class: "limit", title: `capacity ${formatBytes(device.capacity_bytes)}` });
    bar.append(styled(limit, { left: share(device.capacity_bytes) }));
  }
  return { bar, legend: element("div", { class: "legend" }, ...parts.map((part) => legendEntry(...part))) };
}

function deviceButton(view, device) {
  const isJudged = device.capacity_bytes !== undefined;
  const need = `needs ${device.is_lower_bound ? "at least " : ""}${formatBytes(device.required_bytes)}`;
  const verdict = { true: "fits", false: "overflows" }[device.fits] ?? (isJudged ? "untold" : "unjudged");
  const button = element(
    "button",
    { value: device.kind, class: verdict },
    element("b", {}, device.title),
    " ",
    element("span", {}, isJudged ? `${need} of ${formatBytes(device.capacity_bytes)}` : need),
    ...(isJudged ? [gauge(device).bar] : []),
  );
  button.addEventListener("click", () => view.open(device));
  return button;
}

function pressOnly(group, value) {
  for (const button of group.querySelectorAll("button")) button.setAttribute("aria-pressed", button.value === value);
}

function deviceSwitch(view) {
  let stage;
  view.on(["device"], () => {
    if (stage !== view.stage) {
      stage = view.stage;
      byId("devices").replaceChildren(...stage.devices.map((device) => deviceButton(view, device)));
      const titled = (device) => [element("h3", {}, device.title), ...Object.values(gauge(device))];
      byId("gauges").replaceChildren(...stage.devices.flatMap(titled));
    }
    pressOnly(byId("devices"), view.device.kind);
  });
}

/** `stages` holds those that are unpacked. Another is unpacked when it is first chosen. */
function stageSwitch(view, stages) {
  const [group, main] = [byId("stages"), document.querySelector("main")];
  if (!group) return;
  let wanted;
  const open = async (number) => {
    wanted = number;
    main.setAttribute("aria-busy", true);
    if (!stages.has(number)) stages.set(number, await readStage(number));
    if (wanted !== number) return;
    const { devices } = stages.get(number);
    view.open(devices.find(({ kind }) => kind === view.device.kind) ?? devices[0]);
    main.removeAttribute("aria-busy");
  };
  for (const control of group.children) {
    control.addEventListener(control.matches("select") ? "change" : "click", () => open(control.value));
  }
  view.on(["device"], () => {
    const { number } = view.stage;
    for (const part of document.querySelectorAll("[data-stage]")) part.hidden = part.dataset.stage !== number;
    for (const list of group.querySelectorAll("select")) list.value = number;
    pressOnly(group, number);
  });
}
