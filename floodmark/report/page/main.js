// Joins the parts of the page to one view, and opens the stage that the report is about.

function isOnScreen(target) {
  const { top, bottom } = target.getBoundingClientRect();
  return bottom > 120 && top < innerHeight - 60;
}

/** These keys work wherever the focus is, except where they type or scroll. */
function listenForKeys(view) {
  const toPeak = () => {
    view.choose(view.device.peak_step);
    const shows = [...document.querySelectorAll(".area, #alive")].some(isOnScreen);
    if (!shows) byId("timeline").scrollIntoView({ block: "start" });
  };
  const actions = {
    ArrowLeft: () => view.choose(view.step - 1),
    ArrowRight: () => view.choose(view.step + 1),
    p: toPeak,
    P: toPeak,
    "+": () => view.zoom(1 / 2),
    "=": () => view.zoom(1 / 2),
    "-": () => view.zoom(2),
    0: () => view.showAll(),
    Escape: () => view.set({ module: 0 }),
  };
  addEventListener("keydown", (event) => {
    const owners = event.key?.startsWith("Arrow") ? "input, select, pre, .sheet" : "input, select";
    const isTaken = event.ctrlKey || event.metaKey || event.altKey || event.target.closest?.(owners);
    if (isTaken || !Object.hasOwn(actions, event.key)) return;
    event.preventDefault();
    actions[event.key]();
  });
}

offerCopies();
const firstStage = document.querySelector("[data-stage]:not([hidden])").dataset.stage;
const stages = new Map([[firstStage, await readStage(firstStage)]]);
const view = new View();
byId("waiting").remove();
document.querySelector("main").classList.add("drawn");
stageSwitch(view, stages);
deviceSwitch(view);
new Timeline(byId("timeline"), view);
zoomTools(byId("timeline"), view);
listAlive(view);
new Lifetimes(byId("lifetimes"), view);
listLayers(view);
listOps(view);
listenForKeys(view);
view.open(stages.get(firstStage).devices[0]);
document.querySelector("main").removeAttribute("aria-busy");
