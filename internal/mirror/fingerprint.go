package mirror

import (
	"hash/maphash"
	"slices"

	"go.etcd.io/etcd/api/v3/mvccpb"
)

// A fingerprint is a hash of each key's state at one revision, kept when a store is given
// up for being behind.
//
// If etcd then compacts past that revision, the next store has no event to show that it
// is the same history, and a restored cluster looks just like that. But each of its keys
// that claims to be unchanged since the revision can be looked for here. If all are found,
// a watch of such a key has missed nothing.
type fingerprint struct {
	rev int64
	// keys is sorted.
	keys []uint64
}

func fingerprintOf(store *Store) (*fingerprint, error) {
	f := &fingerprint{rev: store.Rev()}
	err := store.eachKey("", f.rev, func(kv *mvccpb.KeyValue) { f.keys = append(f.keys, hashState(kv)) })
	if err != nil {
		return nil, err
	}
	slices.Sort(f.keys)
	return f, nil
}

// agrees reports whether the store's oldest keys are as the fingerprint has them.
func (f *fingerprint) agrees(store *Store) (bool, error) {
	agrees := true
	err := store.eachKey("", max(f.rev, store.Compacted()), func(kv *mvccpb.KeyValue) {
		if agrees && kv.ModRevision <= f.rev {
			_, agrees = slices.BinarySearch(f.keys, hashState(kv))
		}
	})
	return agrees, err
}

func hashState(kv *mvccpb.KeyValue) uint64 {
	type state struct {
		key, value                        uint64
		created, modified, version, lease int64
	}
	return maphash.Comparable(digestSeed, state{
		maphash.Bytes(digestSeed, kv.Key), maphash.Bytes(digestSeed, kv.Value),
		kv.CreateRevision, kv.ModRevision, kv.Version, kv.Lease,
	})
}
