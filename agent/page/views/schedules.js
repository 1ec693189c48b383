import { h } from "../vendor/preact.js";
import { ScheduleList } from "../workflow/schedules.js";

/** @type {View} */
export const Schedules = () => [h("h1", {}, "Schedules"), h(ScheduleList, {})];
