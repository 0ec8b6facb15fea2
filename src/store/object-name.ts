import { describe, invalid } from '../base/errors.js';

const SEGMENT = /^(?!\.\.?$)[\w.-]{1,255}$/;

/** Whether this can be a folder, or the part of a name after its folder. */
export function isSegment(segment: unknown): boolean {
  return typeof segment === 'string' && SEGMENT.test(segment);
}

/** Refuses any name that could lead outside a store, or into another store nested in it. */
export function checkObjectName(name: string): void {
  const segments = typeof name === 'string' ? name.split('/') : [];
  if (segments.length === 2 && segments.every(isSegment)) return;
  throw invalid(
    `${describe(name)} is not an object name; use a folder, a slash, then letters, digits, ".", "-" and "_"`,
  );
}

export function checkFolderName(folder: string): void {
  if (isSegment(folder)) return;
  throw invalid(`${describe(folder)} is not a folder name; use letters, digits, ".", "-" and "_"`);
}

export function folderOf(name: string): string {
  return name.slice(0, name.indexOf('/'));
}
