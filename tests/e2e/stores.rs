//! One conformance suite for both stores.

use berth_controller::kv::{EtcdConfig, EtcdStore, MAX_VALUE_BYTES, RedbStore, Store, Unit};
use berth_tests::Etcd;

fn put(key: &str, value: impl Into<Vec<u8>>) -> Unit {
    vec![(key.to_owned(), Some(value.into().into()))]
}

async fn value(store: &dyn Store, key: &str) -> Option<String> {
    store.get(key).await.unwrap().map(|value| String::from_utf8(value.to_vec()).unwrap())
}

async fn conforms(store: &dyn Store) {
    let mut term = store.lead(&|_| {}).await.unwrap();
    assert_eq!(value(store, "a/1").await, None);

    let writes = vec![
        put("a/2", "old"),
        put("a/1", ""),
        put("a0", "outside"),
        put("a/2", "new"),
        put("a/3", "x"),
        vec![("a/3".into(), None)],
    ];
    term.commit(writes).await.unwrap();
    assert_eq!(
        (value(store, "a/2").await.as_deref(), value(store, "a/3").await),
        (Some("new"), None),
        "later writes win"
    );
    let keys = async |from, limit| {
        store.scan("a/", from, limit).await.unwrap().into_iter().map(|(key, _)| key).collect::<Vec<_>>()
    };
    assert_eq!(
        (keys("", 9).await, keys("2", 9).await, keys("", 1).await),
        (vec!["1".into(), "2".into()], vec!["2".into()], vec!["1".into()])
    );
    assert_eq!(store.scan_below("a/", "", "2", 9).await.unwrap(), [("1".to_owned(), "".into())]);

    let many = (0..1000).map(|n| put(&format!("many/{n:04}"), "x"));
    let large = (0..6).map(|n| put(&format!("large/{n}"), vec![b'x'; MAX_VALUE_BYTES]));
    term.commit(many.chain(large).collect()).await.unwrap();
    assert_eq!(store.scan("many/", "", 5000).await.unwrap().len(), 1000, "a commit may exceed one transaction");
    assert_eq!(
        store.scan("large/", "", 9).await.unwrap().iter().map(|(_, value)| value.len()).sum::<usize>(),
        6 * MAX_VALUE_BYTES
    );

    let (sender, mut entries) = tokio::sync::mpsc::channel(1);
    let count_while_deleting = async {
        let mut count = 0;
        while entries.recv().await.is_some() {
            count += 1;
            if count == 1 {
                term.commit(vec![vec![("many/0999".into(), None)]]).await.unwrap();
            }
        }
        count
    };
    assert_eq!(tokio::join!(store.snapshot(sender), count_while_deleting).1, 1009, "a snapshot is of one moment");

    term.confirm().await.unwrap();
    let mut successor = store.lead(&|_| {}).await.unwrap();
    assert!(term.commit(vec![put("a/2", "stale")]).await.is_err(), "a former leader wrote");
    successor.commit(vec![put("a/1", "next")]).await.unwrap();
    assert_eq!(value(store, "a/2").await.as_deref(), Some("new"));
}

#[tokio::test]
async fn the_embedded_store_conforms_and_keeps_its_data() {
    let dir = tempfile::tempdir().unwrap();
    conforms(&RedbStore::open(&dir.path().join("store")).unwrap()).await;
    assert_eq!(value(&RedbStore::open(&dir.path().join("store")).unwrap(), "a/1").await.as_deref(), Some("next"));
}

#[tokio::test]
async fn etcd_conforms_and_keeps_its_data() {
    let Some(mut etcd) = Etcd::start() else { return };
    let (dir, endpoints) = (tempfile::tempdir().unwrap(), vec![etcd.url.clone()]);
    let connect = async |prefix: &str| {
        let config = EtcdConfig { endpoints: endpoints.clone(), prefix: prefix.to_owned(), ..Default::default() };
        EtcdStore::connect(&config, dir.path(), "").await.unwrap()
    };
    conforms(&connect("/one").await).await;
    etcd.daemon.restart();
    for (prefix, expected) in [("/one", Some("next")), ("/on", None)] {
        assert_eq!(value(&connect(prefix).await, "a/1").await.as_deref(), expected);
    }
}
