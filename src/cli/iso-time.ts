/** A time of day needs its zone, or the answer would depend on the machine. */
const ISO_TIME = /^((?:\d{4}|[+-]\d{6})-\d\d-\d\d)([T ]\d\d:\d\d[\d:.]*(Z|[+-]\d\d:?\d\d))?$/;

/** Undefined unless the text is a day, or a time with its zone, that the calendar has. */
export function fromIsoTime(text: string): Date | undefined {
  const day = ISO_TIME.exec(text)?.[1];
  // `Date` would take 30 February for a day in March.
  if (day === undefined || !new Date(day).toJSON()?.startsWith(day)) return undefined;
  const date = new Date(text.replace(' ', 'T'));
  return Number.isNaN(date.getTime()) ? undefined : date;
}
