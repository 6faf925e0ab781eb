// What inferno's script defines, and svg_search.js uses.

declare const searchcolor: string;
declare const searching: number;
declare function get_params(): Record<string, string>;
declare function parse_params(params: Record<string, string>): string;
/** Keeps an attribute, which inferno puts back when the search is reset. */
declare function orig_save(element: Element, attribute: string): void;
