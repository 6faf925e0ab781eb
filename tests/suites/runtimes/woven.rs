//! What Ruby and PHP have in common: their frames are put among the native ones by counting, and they can compile.

use profiler_tests::Stack;
use profiler_tests::runtimes::{Runtime, each};

use crate::alike::assert_plays;

fn each_of_two() -> impl Iterator<Item = Runtime> {
    each("ruby").chain(each("php"))
}

#[test]
fn a_function_that_is_just_being_called_from_c_shifts_no_other() {
    for runtime in each_of_two() {
        let profile = runtime.record("brief", 1.0);
        let (evaluator, caller) =
            if runtime.kind == "ruby" { ("rb_vm_exec", "Range#each") } else { ("execute_ex", "array_map") };
        assert_plays(&runtime, &profile, &["brief", "repeat"]);
        let [brief, identity] = ["brief", "identity"].map(|function| runtime.name(function));
        let in_order = |stack: &Stack| {
            let outer = stack.frames.iter().take_while(|&&frame| frame != caller);
            stack.passes(&[evaluator, &brief, caller])
                && outer.filter(|&&frame| frame == evaluator).count() == 1
                && (!stack.has(&identity) || stack.passes(&[caller, evaluator, &identity]))
        };
        profile.assert_among(|stack| stack.has(caller) && !stack.has("[truncated]"), 1.0, in_order);
        assert!(profile.count(|stack| stack.has(&identity)) > 50);
    }
}

#[test]
fn a_stack_that_is_too_deep_keeps_its_innermost_frames() {
    for runtime in each_of_two() {
        let profile = runtime.record("deep_through_c", 0.5);
        let innermost = ["descend_through_c", "descend_through_c", "split", "Cart.checkout", "Cart.spin"];
        profile.assert_share(0.8, |stack| runtime.passes(stack, &innermost));
        let is_marked_outside = |stack: &Stack| {
            let mut inner = stack.frames.iter().rev().take(200);
            stack.has("[truncated]") && inner.all(|&frame| frame != "[unknown]")
        };
        profile.assert_among(|stack| runtime.passes(stack, &innermost), 0.99, is_marked_outside);
    }
}

#[test]
fn a_fiber_has_a_whole_stack_of_its_own() {
    for runtime in each_of_two() {
        let profile = runtime.record("fibers", 0.5);
        assert_plays(&runtime, &profile, &["in_fiber", "Cart.spin"]);
        profile.assert_among(|stack| stack.has(&runtime.name("in_fiber")), 1.0, |it| !it.has(&runtime.name("repeat")));
    }
}

#[test]
fn compiled_code_has_the_same_stacks() {
    for runtime in each_of_two().flat_map(|runtime| runtime.with_each_compiler()) {
        let hidden = runtime.capture("split", 0.3, &["record", "-F", "499", "--runtimes", "none"]);
        hidden.assert_share(0.1, |stack| stack.with_kinds().any(|(_, kind)| kind == "generated"));
        assert_plays(&runtime, &runtime.record("split", 0.7), &["split", "repeat", "Cart.checkout", "Cart.spin"]);
        assert_plays(&runtime, &runtime.record("callback", 0.7), &["callback", "sort_numbers", "compare", "Cart.spin"]);
    }
}

#[test]
fn a_ruby_stack_can_begin_with_a_method_in_c() {
    for ruby in each("ruby") {
        assert_plays(&ruby, &ruby.record("enumerated", 0.4), &["produce", "Cart.spin"]);
    }
}

#[test]
fn a_ruby_method_whose_class_has_no_name_has_only_its_own() {
    for ruby in each("ruby") {
        let profile = ruby.record("anonymous", 0.3);
        assert_plays(&ruby, &profile, &["anonymous", "Cart.spin"]);
        profile.assert_share(0.7, |stack| stack.passes(&["own (ruby/scenes.rb)", "nameless (ruby/scenes.rb)"]));
    }
}

#[test]
fn the_constructor_of_a_php_attribute_has_its_callers() {
    for php in each("php") {
        let functions = ["attributes", "ReflectionAttribute::newInstance", "Priced::__construct", "Cart.spin"];
        assert_plays(&php, &php.record("attributes", 0.5), &functions);
    }
}

#[test]
fn php_classes_whose_names_have_one_hash_are_told_apart() {
    for php in each("php") {
        let profile = php.record("alike", 0.5);
        for method in ["CartAb::work", "CartBA::work"] {
            profile.assert_among(|stack| stack.has(&php.name("Cart.spin")), 0.3, |stack| stack.has(method));
        }
    }
}

#[test]
fn a_php_generator_has_those_that_yield_from_it() {
    for php in each("php") {
        let functions = ["suspended", "iterator_to_array", "forward", "relay", "produce", "Cart.spin"];
        assert_plays(&php, &php.record("suspended", 0.5), &functions);
    }
}
