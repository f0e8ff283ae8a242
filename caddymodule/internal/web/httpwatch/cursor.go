package httpwatch

import (
	"encoding/binary"
	"fmt"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// maxCursor leaves room to count on from it.
const maxCursor = 1 << 62

// A cursor is what a client knows: the keys that it follows, as of a revision.
//
// The revision alone does not say which history that is of. A cluster that was restored or replaced
// uses the same numbers again, and may have the same ID. So a cursor also has a digest of those keys.
// A client may go on if the mirror's keys at that revision have the same digest, because it then holds
// just what a snapshot would have given it. Any proxy can check that, with nothing stored.
//
// The digest is the sum of a hash of each key, so a change updates it without reading the others.
// One that is wrong costs a snapshot, and nothing worse.
type cursor struct {
	revision int64
	digest   uint64
	// hasDigest is false if the client has given only a revision.
	hasDigest bool
}

func (c cursor) String() string {
	if !c.hasDigest {
		return strconv.FormatInt(c.revision, 10)
	}
	return fmt.Sprintf("%d-%016x", c.revision, c.digest)
}

func parseCursor(text string) (c cursor, ok bool) {
	revision, digest, hasDigest := strings.Cut(text, "-")
	var err error
	c.revision, err = strconv.ParseInt(revision, 10, 64)
	if err == nil && hasDigest {
		c.digest, err = strconv.ParseUint(digest, 16, 64)
	}
	c.hasDigest = hasDigest
	return c, err == nil && c.revision <= maxCursor
}

// hashItem is a key's part of a digest. Proxies of different releases must agree on it.
func hashItem(item watchproxy.Item) uint64 {
	var lengths [16]byte
	binary.BigEndian.PutUint64(lengths[:8], uint64(item.Revision))
	binary.BigEndian.PutUint64(lengths[8:], uint64(len(item.Key)))
	var hash xxhash.Digest
	hash.Reset()
	_, _ = hash.Write(lengths[:])
	_, _ = hash.Write(item.Key)
	_, _ = hash.Write(item.Value)
	return hash.Sum64()
}

func hashStored(kv *mvccpb.KeyValue) uint64 { return hashItem(storedItem(kv)) }

func storedItem(kv *mvccpb.KeyValue) watchproxy.Item {
	return watchproxy.Item{Key: kv.Key, Value: kv.Value, Revision: kv.ModRevision}
}

// advance moves the session's cursor past the update that its follower has last yielded.
func (s *session) advance(u watchproxy.Update) {
	if u.Snapshot {
		s.cursor, s.hasCursor = cursor{u.Revision, s.follower.Digest(), true}, true
		s.history, s.digestIsExact = s.follower.History(), true
		return
	}
	s.cursor.revision = max(s.cursor.revision, u.Revision)
	if len(u.Items) == 0 {
		return
	}
	replaced, complete := s.follower.Replaced()
	s.digestIsExact = s.digestIsExact && complete
	s.cursor.digest -= replaced
	for _, item := range u.Items {
		if !item.Deleted {
			s.cursor.digest += hashItem(item)
		}
	}
}
