import type { ObjectStore } from './object-store.js';
import type { S3StoreOptions } from './s3/options.js';

/** What another thread needs to open the same store, as plain data. */
export type StoreRecipe =
  | { readonly directory: string }
  | {
      readonly s3: Omit<S3StoreOptions, 'client'> & { stallTimeoutMs: number };
      /** The variables that the store's client is configured from. */
      readonly env: Record<string, string>;
    };

const recipes = new WeakMap<ObjectStore, () => StoreRecipe>();

/** A copy or Proxy of the store is not marked: another thread would go round whatever it adds. */
export function markReopenable(store: ObjectStore, recipe: () => StoreRecipe): ObjectStore {
  recipes.set(store, recipe);
  return store;
}

export function recipeOf(store: ObjectStore): StoreRecipe | undefined {
  return recipes.get(store)?.();
}
