//! Tests of the whole module, worker included, on small programs that are compiled for them.

use super::*;

#[test]
fn names_the_running_test_program() {
    let file = std::fs::File::open("/proc/self/exe").unwrap();
    let binary = Arc::new(Binary::new(file, "self".into(), None));
    let offset = find_function(&binary, "main").unwrap();
    let mut symbolizer = Symbolizer::new();
    assert_eq!(&*symbolizer.name_file(&binary, &[offset])[0][0].name, "main");
    assert_eq!(symbolizer.take_notes(), [""; 0]);
}
