package httpwatch

import (
	"context"
	"errors"
	"hash/maphash"
	"math"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/server/v3/storage/mvcc"
	"golang.org/x/sync/semaphore"
	"k8s.io/utils/lru"

	"github.com/caddyetcd/caddy-etcd/internal/budget"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

const (
	// maxRemembered bounds each of a verifier's tables.
	maxRemembered = 1 << 15
	// maxScans bounds the scans of small selections, and those of large ones.
	maxScans = 2
	// emptyRevision is the last at which every cluster has no keys.
	emptyRevision = 1
)

var errOverLimit = errors.New("the selection is too large for this lane")

// A verifier decides whether a cursor is of the mirror's history. That takes a scan of the client's
// keys, so it remembers its results, and the cursors that long polls will come back with.
type verifier struct {
	seed maphash.Seed
	// digests has a uint64 for a point, and newest the highest cursor that is known for a subject.
	digests, newest *lru.Cache
	// issued has the points of long polls' replies, if a replaced history had those revisions too.
	issued *lru.Cache
	// A scan starts in the first lane, and moves on if it is over that one's limit. So a small
	// selection never waits for the whole of a large one.
	lanes [2]scanLane
}

type scanLane struct {
	places *semaphore.Weighted
	limit  int
}

// A subject is one selection in one history. Its keys are hashed, since a client chooses their size.
type subject struct {
	history watchproxy.History
	keys    uint64
}

// A point is a subject at one revision.
type point struct {
	subject
	revision int64
}

// ambiguous reports whether a history that was replaced had this revision too.
func (p point) ambiguous() bool {
	return p.revision > emptyRevision && p.revision <= p.history.ReplacedUpTo
}

func newVerifier() *verifier {
	return &verifier{
		seed: maphash.MakeSeed(), digests: lru.New(maxRemembered), newest: lru.New(maxRemembered), issued: lru.New(maxRemembered),
		lanes: [2]scanLane{{semaphore.NewWeighted(maxScans), budget.Small}, {semaphore.NewWeighted(maxScans), math.MaxInt}},
	}
}

func (s *session) pointIn(history watchproxy.History) point {
	keys := maphash.Comparable(s.handler.verifier.seed, [2]string{string(s.Key), string(s.End)})
	return point{subject{history, keys}, s.cursor.revision}
}

// verify reports whether the session may go on from the client's cursor, and gives that a digest
// if it has none.
//
// A revision alone cannot be checked. It is taken on trust, unless this proxy has seen a history
// replaced that had it, and has not handed it out since.
func (s *session) verify(ctx context.Context, store *mirror.Store, history watchproxy.History) (bool, error) {
	at := s.pointIn(history)
	if !s.sent.hasDigest && at.ambiguous() {
		_, issued := s.handler.verifier.issued.Get(at)
		if !issued {
			return false, nil
		}
	}
	digest, err := s.digestAt(ctx, store, at)
	// A watch can start at the revision of a compaction, though the one before cannot be read.
	unreadable := errors.Is(err, mvcc.ErrCompacted)
	if err != nil && !unreadable {
		return false, err
	}
	if s.sent.hasDigest && (unreadable || digest != s.sent.digest) {
		return false, nil
	}
	s.cursor = cursor{at.revision, digest, true}
	s.history, s.digestIsExact = history, !unreadable
	return true, nil
}

func (s *session) digestAt(ctx context.Context, store *mirror.Store, at point) (digest uint64, err error) {
	digest, known := s.handler.verifier.lookUp(at, s.sent)
	if known {
		return digest, nil
	}
	for _, lane := range s.handler.verifier.lanes {
		digest, err = s.scanIn(ctx, lane, store, at)
		if !errors.Is(err, errOverLimit) {
			break
		}
	}
	return digest, err
}

func (s *session) scanIn(ctx context.Context, lane scanLane, store *mirror.Store, at point) (uint64, error) {
	err := lane.places.Acquire(ctx, 1)
	if err != nil {
		return 0, err
	}
	defer lane.places.Release(1)
	// When a proxy stops, its clients come together, and those ahead in the queue have done the work.
	digest, known := s.handler.verifier.lookUp(at, s.sent)
	if known {
		return digest, nil
	}
	size := 0
	_, err = store.ScanHistory(ctx, &pb.RangeRequest{Key: s.Key, RangeEnd: s.End, Revision: at.revision}, func(page []*mvccpb.KeyValue) bool {
		for _, kv := range page {
			size += itemSize(storedItem(kv))
			digest += hashStored(kv)
		}
		return size <= lane.limit
	})
	switch {
	case err != nil:
		return 0, err
	case size > lane.limit:
		return 0, errOverLimit
	}
	s.handler.verifier.remember(at, digest)
	return digest, nil
}

// lookUp returns the digest at a point, if that is known without a scan.
//
// Quiet clients of the same keys differ only in the revision of their last heartbeat. So a client's digest
// is also accepted if it is that of a later revision: the changes from its cursor on lead to that state.
func (v *verifier) lookUp(at point, sent cursor) (digest uint64, known bool) {
	if at.revision <= emptyRevision {
		return 0, true
	}
	value, known := v.digests.Get(at)
	if known {
		return value.(uint64), true
	}
	newest := v.newestOf(at.subject)
	if sent.hasDigest && newest.digest == sent.digest && newest.revision >= at.revision {
		return sent.digest, true
	}
	return 0, false
}

func (v *verifier) newestOf(of subject) cursor {
	value, _ := v.newest.Get(of)
	newest, _ := value.(cursor)
	return newest
}

// remember may lose the newer of two cursors that race, which costs only a scan.
func (v *verifier) remember(at point, digest uint64) {
	v.digests.Add(at, digest)
	if at.revision > v.newestOf(at.subject).revision {
		v.newest.Add(at.subject, cursor{at.revision, digest, true})
	}
}

// expectReturn is for a long poll that is about to be answered with the session's cursor.
func (s *session) expectReturn() {
	if !s.digestIsExact {
		return
	}
	at := s.pointIn(s.history)
	s.handler.verifier.remember(at, s.cursor.digest)
	if at.ambiguous() {
		s.handler.verifier.issued.Add(at, nil)
	}
}
