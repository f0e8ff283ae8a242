package relogin

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"sync"
	"time"

	"github.com/golang-jwt/jwt/v5"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/account"
	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

// maxTokens bounds those that are kept. They come no faster than etcd computes bcrypts.
const maxTokens = 100_000

// A digest stands for a name and a password, neither of which is kept. Its key never leaves the process.
type digest [sha256.Size]byte

var digestKey = []byte(rand.Text())

// digestOf takes the encoded request, so that no two readings of one can differ.
func digestOf(request []byte) digest {
	mac := hmac.New(sha256.New, digestKey)
	mac.Write(request)
	return digest(mac.Sum(nil))
}

// A login is one call.
type login struct {
	digest digest
	// source is the client's certificate or address. caller is the same, or the user if the call has a
	// token that is known to be the user's.
	user, source, caller account.Name
	arrived              time.Time
	suspicion            suspicion
}

// A token is one that etcd has given for a digest.
type token struct {
	digest  digest
	text    string
	askedAt time.Time
	took    time.Duration
	header  *pb.ResponseHeader
	// era is that of a moment before it was asked for. signed is true of a JWT.
	era    era
	signed bool
	checks recent.Answer[*pb.ResponseHeader]
}

func newToken(d digest, resp *pb.AuthenticateResponse, askedAt time.Time, in era) *token {
	return &token{
		digest: d, text: resp.Token, header: resp.Header, askedAt: askedAt, took: time.Since(askedAt),
		era: in, signed: upstream.ByToken(resp.Token).HasJWT(),
	}
}

// life leaves whoever gets a JWT at least half of its time.
func (t *token) life(most time.Duration) time.Duration {
	var claims jwt.RegisteredClaims
	if _, _, err := jwt.NewParser().ParseUnverified(t.text, &claims); err != nil || claims.ExpiresAt == nil {
		return most
	}
	return min(most, time.Until(claims.ExpiresAt.Time)/2)
}

// tokens has the latest token of each digest. The zero value is ready.
type tokens struct {
	mu     sync.Mutex
	latest map[digest]*token
}

func (ts *tokens) find(d digest) *token {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	return ts.latest[d]
}

func (ts *tokens) keep(t *token, most time.Duration) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.latest == nil {
		ts.latest = map[digest]*token{}
	}
	if len(ts.latest) < maxTokens {
		ts.latest[t.digest] = t
		contain.After(t.life(most)-time.Since(t.askedAt), func() { ts.drop(t) })
	}
}

func (ts *tokens) drop(t *token) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if ts.latest[t.digest] == t {
		delete(ts.latest, t.digest)
	}
}
