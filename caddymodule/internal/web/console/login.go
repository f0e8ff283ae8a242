package console

import (
	"context"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"hash/maphash"
	"net/http"
	"net/netip"
	"path"
	"strings"
	"time"
	"unicode/utf8"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/server/v3/auth"
	"go.uber.org/zap"
	"golang.org/x/time/rate"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/rpc"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// maxLoginBytes bounds the body of a login, and the cookie. Browsers keep none that is larger.
	maxLoginBytes = 4000
	loginTimeout  = 10 * time.Second

	// Each attempt costs etcd a bcrypt, which takes a core for about 60 ms. These are for one
	// address and for all, in a second and in a burst.
	addressLogins, addressBurst = 0.2, 5
	allLogins, allBurst         = 2, 10

	// So many logins that have ended are refused, for so long.
	maxEnded  = 1000
	endedLife = 24 * time.Hour
)

// A login is what the cookie holds while auth is on.
type login struct {
	user, token string
	// rights is the fingerprint of the user's rights when it logged in. The login ends when they change,
	// on every proxy and across a restart. A visitor who alters it gains nothing that etcd does not allow.
	rights string
}

func (l login) encode() string {
	return base64.RawURLEncoding.EncodeToString([]byte(l.user)) + "~" + l.rights + "." + l.token
}

func parseLogin(cookie string) (_ login, ok bool) {
	claims, token, _ := strings.Cut(cookie, ".")
	encoded, rights, _ := strings.Cut(claims, "~")
	user, err := base64.RawURLEncoding.DecodeString(encoded)
	validUser := err == nil && len(user) > 0 && utf8.Valid(user)
	return login{user: string(user), token: token, rights: rights}, validUser && token != ""
}

// cookieName differs between consoles. A browser sends a cookie to every port of a host, and one
// cluster must not be handed the token of another.
func cookieName(r Request) string {
	return fmt.Sprintf("etcd_console_%.4x", sha256.Sum256([]byte(r.Host+path.Dir(r.OriginalPath))))
}

// cookie is a login or a pass, or else empty.
func (r Request) cookie() string {
	cookie, err := r.Cookie(cookieName(r))
	if err != nil || len(cookie.Value) > maxLoginBytes {
		return ""
	}
	return cookie.Value
}

// answerWithCookie removes the cookie if value is empty. It gives no Path, so the browser takes the directory
// of this request: the console's own api/, under whatever prefix the browser knows it by.
func (c call) answerWithCookie(value string) {
	cookie := &http.Cookie{
		Name: cookieName(c.Request), Value: value, HttpOnly: true, SameSite: http.SameSiteStrictMode,
		// The page's origin tells of TLS that has ended at a proxy before this one.
		Secure: c.TLS != nil || strings.HasPrefix(c.Header.Get("Origin"), "https://"),
	}
	if value == "" {
		cookie.MaxAge = -1
	}
	http.SetCookie(c.w, cookie)
	c.w.WriteHeader(http.StatusNoContent)
}

// loginLimits take fixed memory: addresses whose hashes meet share an allowance.
type loginLimits struct {
	all       *rate.Limiter
	seed      maphash.Seed
	byAddress [1024]*rate.Limiter
}

func newLoginLimits() *loginLimits {
	l := &loginLimits{all: rate.NewLimiter(allLogins, allBurst), seed: maphash.MakeSeed()}
	for i := range l.byAddress {
		l.byAddress[i] = rate.NewLimiter(addressLogins, addressBurst)
	}
	return l
}

// allow counts an IPv6 network as one address. An address that is refused takes nothing from the others.
func (l *loginLimits) allow(ip string) bool {
	if addr, err := netip.ParseAddr(ip); err == nil && addr.Unmap().Is6() {
		ip = netip.PrefixFrom(addr, 64).Masked().String()
	}
	return l.byAddress[maphash.String(l.seed, ip)%uint64(len(l.byAddress))].Allow() && l.all.Allow()
}

// decode reads the JSON body of a login or a ticket.
func (c call) decode(ctx context.Context, form any) error {
	defer rpc.Interrupt(ctx, c.w, c.Request.Request)()
	return json.NewDecoder(http.MaxBytesReader(c.w, c.Body, maxLoginBytes)).Decode(form)
}

func (c *Console) login(call call) error {
	if !c.logins.allow(call.ClientIP) {
		return refuse(http.StatusTooManyRequests, "There have been too many attempts to log in. Wait five seconds.")
	}
	ctx, cancel := context.WithTimeout(upstream.Credential{}.On(call.Context()), loginTimeout)
	defer cancel()
	var form struct{ User, Password string }
	if err := call.decode(ctx, &form); err != nil || form.User == "" {
		return refuse(http.StatusBadRequest, `Send {"user": …, "password": …}, in at most %d bytes.`, maxLoginBytes)
	}

	resp, err := pb.NewAuthClient(c.cluster.Upstream.Callers()).Authenticate(ctx, &pb.AuthenticateRequest{Name: form.User, Password: form.Password})
	switch {
	case upstream.Is(err, rpctypes.ErrGRPCAuthNotEnabled):
		return refuse(http.StatusConflict, "etcd's auth is off, so there is no login. Load the page again.")
	case upstream.Denied(err), upstream.Is(err, auth.ErrNoPasswordUser):
		// The name is left out, as it may be a password in the wrong field.
		call.Log.Warn("etcd refused a login to the console", zap.String("client_ip", call.ClientIP))
		return refuse(http.StatusUnauthorized, "etcd knows no user with that name and password.")
	case err != nil:
		return errNoEtcd
	}
	who := login{user: form.User, token: resp.Token}
	granted, err := c.gate.askRights(call.Context(), who)
	if err != nil {
		return err
	}
	who.rights = granted.fingerprint()
	cookie := who.encode()
	if len(cookie) > maxLoginBytes {
		return refuse(http.StatusUnprocessableEntity, "This user's name and token are over %d bytes, too long for a cookie. Use another user.", maxLoginBytes)
	}
	call.Log.Info("a user logged in to the console", zap.String("user", form.User), zap.String("client_ip", call.ClientIP))
	// etcd gives the same JWT to all of a user's logins in one second.
	c.gate.ended.take(cookie)
	call.answerWithCookie(cookie)
	return nil
}

// logout ends the pass or the login, and with it each tail that was opened with the cookie. It cannot
// end the token: etcd has no call for that.
func (c *Console) logout(call call) error {
	c.gate.passes.take(call.cookie())
	if who, ok := parseLogin(call.cookie()); ok {
		c.gate.ended.add(who.encode())
		c.gate.sessions.forget(who)
	}
	call.answerWithCookie("")
	return nil
}

func (c *Console) session(call call) error {
	byPass := call.visitor.user == "" && call.CaddyUser == ""
	return writeJSON(call.w, struct {
		Cluster string `json:"cluster"`
		// User is empty while auth is off.
		User string `json:"user"`
		Root bool   `json:"root"`
		// Pass says that the visitor came by a link, and so can log out.
		Pass bool `json:"pass,omitempty"`
		// Partial says that the proxy has a mirror_prefix.
		Partial bool `json:"partial,omitempty"`
	}{c.name, call.visitor.user, call.visitor.root, byPass, !c.cluster.Mirror.Covers(keyspace.Prefix(""))})
}
