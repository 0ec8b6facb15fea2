import { existsSync, readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';

/** The relative links on a Markdown page whose file or heading does not exist. */
export function brokenLinks(page: string): string[] {
  const links = [...proseOf(page).matchAll(/\]\((?!\w+:)([^)#]*)#?([^)]*)\)/g)];
  return links.flatMap(([link, path, anchor]) => {
    const target = path ? join(dirname(page), path) : page;
    const works = existsSync(target) && (!anchor || anchorsOf(target).includes(anchor));
    return works ? [] : [`${basename(page)}: ${link}`];
  });
}

function proseOf(page: string): string {
  return readFileSync(page, 'utf8').replaceAll(/^```.*?^```$/gms, '');
}

/** As GitHub makes them from headings. */
function anchorsOf(page: string): string[] {
  return [...proseOf(page).matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
    heading!
      .toLowerCase()
      .replaceAll(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );
}
