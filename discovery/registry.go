package discovery

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/mirror"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
	"github.com/caddyetcd/caddy-etcd/watchproxy"
)

// KeyPrefix is that of all the keys in which the service keeps its tokens.
const KeyPrefix = "/_etcd/"

// The stored format. Whoever reads the keyspace must not learn a token, so a token's keys are
// under registryPrefix and its digest. Below that, size and members are as etcd's v3 protocol
// has them. Each token also has an empty key under expiryPrefix, which orders tokens by the end
// of their life.
const (
	registryPrefix = "/_etcd/registry/"
	sizeKey        = "/_config/size"
	metaKey        = "/_config/meta"
	refusedPrefix  = "/_config/refused/"
	membersKey     = "/members"
	expiryPrefix   = "/_etcd/discovery/expiry/"

	digestPrefix = "sha256-"
	// tokenMark stands for the token in a stored value. No registration has a control character.
	tokenMark = "\x1a"

	tokenFormat = 2
)

// meta holds the expiry as a time, as a lease would start over with each leader.
type meta struct {
	Format  int       `json:"format"`
	Expires time.Time `json:"expires"`
	// Created has the revisions that the size and the members had before the token was moved
	// from format 1. They give the members' order, and waiting clients resume by them.
	Created map[string]int64 `json:"created,omitempty"`
}

const (
	maxRefusals  = 20
	sweepBatch   = 60
	storeTimeout = 4 * time.Second
)

// A registry keeps tokens in the cluster, so that any proxy serves any token.
type registry struct {
	up      *upstream.Upstream
	mirror  *mirror.Mirror
	watches *watchproxy.Proxy
	census  *census
}

func expiryKey(at time.Time, digest string) string {
	return fmt.Sprintf("%s%012d/%s", expiryPrefix, at.Unix(), digest)
}

// memberKey is a registration's key in the protocol, which is not where it is stored.
func memberKey(token, id string) string { return registryPrefix + token + membersKey + "/" + id }

// digest needs no salt, as a token is 128 random bits.
func (t *token) digest() string {
	return fmt.Sprintf("%s%x", digestPrefix, sha256.Sum256([]byte(t.ID)))
}

// key is where one of the token's keys is stored. name begins with a slash.
func (t *token) key(name string) string { return registryPrefix + t.digest() + name }

// seal takes the token out of a value, in case a member is named after it. unseal puts it back.
func (t *token) seal(value string) string { return strings.ReplaceAll(value, t.ID, tokenMark) }
func (t *token) unseal(value []byte) string {
	return strings.ReplaceAll(string(value), tokenMark, t.ID)
}

// quote makes a caller's text fit for the store and the log.
func (t *token) quote(text string) string { return clip(strings.ReplaceAll(text, t.ID, "<token>")) }

func (r registry) mint(ctx context.Context, size int, ttl time.Duration, limit int64) (*token, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	var secret [16]byte
	_, _ = rand.Read(secret[:])
	now := time.Now()
	t := &token{ID: hex.EncodeToString(secret[:]), Size: size, Expires: now.Add(ttl + time.Second - 1).Truncate(time.Second).UTC()}
	stored, err := json.Marshal(meta{Format: tokenFormat, Expires: t.Expires})
	if err != nil {
		return nil, err
	}

	full := fmt.Errorf("%w: the service holds max_tokens (%d); try again when some have expired", errLimit, limit)
	before, err := r.census.before(ctx, now, limit)
	if err != nil {
		return nil, err
	}
	if before.atMost >= limit {
		return nil, full
	}
	resp, err := r.up.KV().Txn(ctx).Then(
		clientv3.OpPut(t.key(sizeKey), strconv.Itoa(size)),
		clientv3.OpPut(t.key(metaKey), string(stored)),
		clientv3.OpPut(expiryKey(t.Expires, t.digest()), ""),
	).Commit()
	if err != nil {
		return nil, err
	}
	after, err := r.census.after(ctx, now, limit, before, resp.Header.Revision)
	if err == nil && after.atMost <= limit {
		return t, nil
	}
	// Another request took the last place, or may have. If this fails, the token expires.
	_, _ = r.up.KV().Txn(ctx).Then(erase(expiryKey(t.Expires, t.digest()))...).Commit()
	return nil, cmp.Or(err, full)
}

// erase deletes the token that an expiry key names, in either format.
func erase(expiry string) []clientv3.Op {
	id := expiry[strings.LastIndexByte(expiry, '/')+1:]
	return []clientv3.Op{clientv3.OpDelete(expiry), clientv3.OpDelete(registryPrefix+id+"/", clientv3.WithPrefix())}
}

// sweep erases some expired tokens, and reports whether there are more. Nothing
// depends on it but space: load refuses a token from the moment that it expires.
func (r registry) sweep(ctx context.Context) (more bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	resp, err := r.mirror.Read(ctx, &pb.RangeRequest{Key: []byte(expiryPrefix), RangeEnd: []byte(expiryKey(time.Now(), "")), Limit: sweepBatch})
	if err != nil || len(resp.Kvs) == 0 {
		return false, err
	}
	var ops []clientv3.Op
	for _, kv := range resp.Kvs {
		ops = append(ops, erase(string(kv.Key))...)
	}
	_, err = r.up.KV().Txn(ctx).Then(ops...).Commit()
	return resp.More && err == nil, err
}

// load is linearizable. With errNoToken it still returns the revision.
func (r registry) load(ctx context.Context, id string) (*token, error) {
	if !tokenPattern.MatchString(id) {
		return &token{ID: id}, errNoToken
	}
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	t, err := r.read(ctx, id)
	if !errors.Is(err, errNoToken) {
		return t, err
	}
	if err := r.upgrade(ctx, id); err != nil {
		return t, err
	}
	// Another request may have moved it, even if this one found nothing to move.
	return r.read(ctx, id)
}

func (r registry) read(ctx context.Context, id string) (*token, error) {
	t := &token{ID: id}
	key, end := keyspace.Prefix(t.key("/"))
	resp, err := r.mirror.Read(ctx, &pb.RangeRequest{Key: key, RangeEnd: end})
	if err != nil {
		return t, err
	}
	t.Rev = resp.Header.GetRevision()
	var stored meta
	// The keys come in order: meta, the refusals, the size, and then the members.
	for _, kv := range resp.Kvs {
		name, value := string(kv.Key[len(key)-1:]), t.unseal(kv.Value)
		if name == sizeKey {
			t.storedAt = kv.CreateRevision
		}
		created := kv.CreateRevision
		movedWithToken := created == t.storedAt && stored.Created[name] != 0
		if movedWithToken {
			created = min(created, stored.Created[name])
		}
		// A key that does not parse was not written here, and counts for nothing.
		switch {
		case name == sizeKey:
			t.Size, _ = strconv.Atoi(value)
			t.mintedAt = created
		case name == metaKey:
			_ = json.Unmarshal(kv.Value, &stored)
		case strings.HasPrefix(name, refusedPrefix):
			var refused refusal
			if json.Unmarshal([]byte(value), &refused) == nil {
				t.Refusals = append(t.Refusals, refused)
			}
		default:
			m, err := parseMember(strings.TrimPrefix(name, membersKey+"/"), value)
			if err == nil {
				m.Rev = created
				t.Members = append(t.Members, m)
			}
		}
	}
	if stored.Format > tokenFormat {
		return &token{ID: id, Rev: t.Rev}, fmt.Errorf("the token has format %d, which is from a later release", stored.Format)
	}
	if t.Expires = stored.Expires; t.Size <= 0 || !time.Now().Before(t.Expires) {
		return &token{ID: id, Rev: t.Rev}, errNoToken
	}
	slices.SortFunc(t.Members, func(a, b member) int { return cmp.Compare(a.Rev, b.Rev) })
	// A client with direct access to etcd can register beyond the size.
	t.Members = t.Members[:min(len(t.Members), t.Size)]
	slices.SortFunc(t.Refusals, func(a, b refusal) int { return a.At.Compare(b.At) })
	return t, nil
}

// write does op if t is still there and no key under one of its prefixes has
// been written since it was loaded. It returns the revision, or 0.
func (r registry) write(ctx context.Context, t *token, prefix string, op clientv3.Op) (int64, error) {
	resp, err := r.up.KV().Txn(ctx).If(
		clientv3.Compare(clientv3.CreateRevision(t.key(sizeKey)), "=", t.storedAt),
		clientv3.Compare(clientv3.ModRevision(t.key(prefix)), "<", t.Rev+1).WithPrefix(),
	).Then(op).Commit()
	if err != nil || !resp.Succeeded {
		return 0, err
	}
	return resp.Header.Revision, nil
}

// register adds a member, or returns the same registration made before. The
// token returned is as of the outcome.
func (r registry) register(ctx context.Context, tokenID, id, value string) (*token, member, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	m, invalid := parseMember(id, value)
	for {
		t, err := r.load(ctx, tokenID)
		if err != nil {
			return t, member{}, err
		}
		if same, ok := t.member(id); ok && same.Value == value {
			return t, same, nil
		}
		if refused := cmp.Or(invalid, t.admits(m)); refused != nil {
			r.noteRefusal(ctx, t, value, refused)
			return t, member{}, refused
		}
		if m.Rev, err = r.write(ctx, t, membersKey, clientv3.OpPut(t.key(membersKey+"/"+id), t.seal(value))); m.Rev != 0 || err != nil {
			t.Rev = max(t.Rev, m.Rev)
			return t, m, err
		}
	}
}

// noteRefusal keeps the first few different refusals. A refused etcd retries.
func (r registry) noteRefusal(ctx context.Context, t *token, value string, cause error) {
	note := refusal{At: time.Now().UTC(), Value: t.quote(value), Cause: t.quote(cause.Error())}
	stored, err := json.Marshal(note)
	name := fmt.Sprintf("%s%.8x", t.key(refusedPrefix), sha256.Sum256([]byte(note.Value+note.Cause)))
	for err == nil && len(t.Refusals) < maxRefusals &&
		!slices.ContainsFunc(t.Refusals, func(r refusal) bool { return r.Value == note.Value && r.Cause == note.Cause }) {
		if rev, err := r.write(ctx, t, refusedPrefix, clientv3.OpPut(name, string(stored))); rev != 0 || err != nil {
			return
		}
		t, err = r.load(ctx, t.ID)
	}
}

// free removes a member, so that another can take its slot.
func (r registry) free(ctx context.Context, tokenID, id string) (*token, member, error) {
	ctx, cancel := context.WithTimeout(ctx, storeTimeout)
	defer cancel()
	for {
		t, err := r.load(ctx, tokenID)
		if err != nil {
			return t, member{}, err
		}
		m, ok := t.member(id)
		if !ok {
			return t, m, errNoMember
		}
		if rev, err := r.write(ctx, t, membersKey, clientv3.OpDelete(t.key(membersKey+"/"+id))); rev != 0 || err != nil {
			t.Rev = max(t.Rev, rev)
			return t, m, err
		}
	}
}

// await calls done with the token, from t on and after each change, until it
// reports true. It goes by state and not by history, so compaction is nothing to
// it: etcd's client would ask for a compacted revision forever.
func (r registry) await(ctx context.Context, t *token, done func(*token) bool) error {
	if done(t) {
		return nil
	}
	ctx, cancel := context.WithDeadlineCause(ctx, t.Expires, errNoToken)
	defer cancel()
	errDone := errors.New("done")
	key, end := keyspace.Prefix(t.key("/"))
	err := r.watches.FollowEach(ctx, watchproxy.Selection{Key: key, End: end, Resume: true, After: t.Rev}, func(u watchproxy.Update) (err error) {
		if u.Revision <= t.Rev && !u.Snapshot {
			return nil
		}
		if t, err = r.load(ctx, t.ID); err == nil && done(t) {
			return errDone
		}
		return err
	})
	if errors.Is(err, errDone) {
		return nil
	}
	return err
}
