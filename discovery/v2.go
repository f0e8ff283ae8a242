package discovery

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strconv"
	"strings"
)

// A v2Request is one request of etcd's v2 discovery protocol.
type v2Request struct {
	// operation is "read", "wait", "register" or "free".
	operation string
	token     string
	// size is whether it is about _config/size. Otherwise it is about member, or
	// about the whole token if that is empty.
	size   bool
	member string
	// waitIndex is the first index waited for, or 0 for what comes next.
	waitIndex int64
	value     string
}

// parseV2 takes parameters from the query and from a form in the body, as etcd does.
func parseV2(method, path, query, body string) (v2Request, error) {
	var req v2Request
	var rest string
	req.token, rest, _ = strings.Cut(strings.Trim(path, "/"), "/")
	if req.size = "/"+rest == sizeKey; !req.size {
		req.member = rest
	}
	if !tokenPattern.MatchString(req.token) {
		return req, fmt.Errorf("%w; a token is 32 hex digits, in lower case", errNoToken)
	}
	if strings.HasPrefix(req.member, "_") || strings.Contains(req.member, "/") {
		return req, errOutside
	}
	params, err := url.ParseQuery(body + "&" + query)
	if err != nil {
		return req, fmt.Errorf("%w: the query or form is not URL-encoded", errInvalid)
	}
	for _, name := range []string{"ttl", "dir", "prevValue", "prevIndex", "refresh", "stream"} {
		if v := params.Get(name); v != "" && v != "false" {
			return req, fmt.Errorf("%w: it sets %s", errOutside, name)
		}
	}

	switch {
	case method == http.MethodGet || method == http.MethodHead:
		req.operation = "read"
		err = req.parseWait(params)
	case req.member == "":
		err = errMethod
	case method == http.MethodPut && params.Get("prevExist") == "true":
		err = fmt.Errorf("%w: a registration cannot be changed", errOutside)
	case method == http.MethodPut:
		req.operation, req.value = "register", params.Get("value")
	case method == http.MethodDelete:
		req.operation = "free"
	default:
		err = errMethod
	}
	return req, err
}

func (req *v2Request) parseWait(params url.Values) (err error) {
	switch params.Get("wait") {
	case "", "false":
		return nil
	case "true":
	default:
		return fmt.Errorf("%w: wait must be true or false", errInvalid)
	}
	if req.operation = "wait"; req.size {
		return fmt.Errorf("%w: the size never changes", errOutside)
	}
	if text := params.Get("waitIndex"); text != "" {
		if req.waitIndex, err = strconv.ParseInt(text, 10, 64); err != nil || req.waitIndex < 0 {
			return fmt.Errorf("%w: waitIndex must be a whole number", errInvalid)
		}
	}
	return nil
}

type v2Node struct {
	Key           string   `json:"key"`
	Value         string   `json:"value,omitempty"`
	Dir           bool     `json:"dir,omitempty"`
	Nodes         []v2Node `json:"nodes,omitempty"`
	ModifiedIndex int64    `json:"modifiedIndex"`
	CreatedIndex  int64    `json:"createdIndex"`
}

type v2Response struct {
	Action   string  `json:"action"`
	Node     v2Node  `json:"node"`
	PrevNode *v2Node `json:"prevNode,omitempty"`
}

type v2Error struct {
	ErrorCode int    `json:"errorCode"`
	Message   string `json:"message"`
	Cause     string `json:"cause"`
	Index     int64  `json:"index"`
}

// v2Messages are the texts that go with the codes which clients act on.
var v2Messages = map[int]string{100: "Key not found", 105: "Key already exists"}

func memberNode(t *token, m member) v2Node {
	return v2Node{Key: registryPrefix + t.ID + "/" + m.ID, Value: m.Value, ModifiedIndex: m.Rev, CreatedIndex: m.Rev}
}

func (x *exchange) serveV2() {
	req, t, resp, err := x.answerV2()
	v, shown := x.finish(x.r.Context(), cmp.Or(req.operation, "other"), err)
	x.setIndex(t.Rev)
	switch {
	case x.started && err != nil:
		// etcd's client takes an empty body for a timeout, and asks again.
	case err != nil:
		if errors.Is(err, errMethod) {
			x.w.Header().Set("Allow", "GET, PUT, DELETE")
		}
		x.writeJSON(v.status, v2Error{v.v2Code, cmp.Or(v2Messages[v.v2Code], v.kind.Error()), shown.Error(), t.Rev})
	case req.operation == "register":
		x.writeJSON(http.StatusCreated, resp)
	default:
		x.writeJSON(http.StatusOK, resp)
	}
}

func (x *exchange) setIndex(rev int64) { x.w.Header().Set("X-Etcd-Index", strconv.FormatInt(rev, 10)) }

func (x *exchange) answerV2() (req v2Request, t *token, resp v2Response, err error) {
	ctx, t := x.r.Context(), new(token)
	if err := x.allowed.request(); err != nil {
		return req, t, resp, err
	}
	body, err := x.readForm()
	if err == nil {
		req, err = parseV2(x.r.Method, x.r.URL.Path, x.r.URL.RawQuery, body)
	}
	if err != nil {
		return req, t, resp, err
	}

	var m member
	switch req.operation {
	case "register":
		t, m, err = x.register(ctx, req.token, req.member, req.value)
		return req, t, v2Response{Action: "create", Node: memberNode(t, m)}, err
	case "free":
		t, m, err = x.free(ctx, req.token, req.member)
		before := memberNode(t, m)
		return req, t, v2Response{"delete", v2Node{Key: before.Key, ModifiedIndex: t.Rev, CreatedIndex: m.Rev}, &before}, err
	}
	if t, err = x.registry.load(ctx, req.token); err != nil {
		return req, t, resp, err
	}
	if req.operation == "wait" {
		resp, err = x.waitV2(req, t)
	} else {
		resp, err = readV2(req, t)
	}
	return req, t, resp, err
}

func (x *exchange) readForm() (string, error) {
	body, err := io.ReadAll(http.MaxBytesReader(x.w, x.r.Body, maxRequest))
	if err != nil {
		return "", fmt.Errorf("%w: the body was cut short, or is over %d bytes", errInvalid, maxRequest)
	}
	return string(body), nil
}

func readV2(req v2Request, t *token) (v2Response, error) {
	node := v2Node{Key: registryPrefix + t.ID, ModifiedIndex: t.mintedAt, CreatedIndex: t.mintedAt}
	switch m, registered := t.member(req.member); {
	case req.size:
		node.Key, node.Value = node.Key+sizeKey, strconv.Itoa(t.Size)
	case registered:
		node = memberNode(t, m)
	case req.member != "":
		return v2Response{}, errNoMember
	default:
		node.Dir = true
		for _, m := range t.Members {
			node.Nodes = append(node.Nodes, memberNode(t, m))
		}
	}
	return v2Response{Action: "get", Node: node}, nil
}

func (x *exchange) waitV2(req v2Request, t *token) (resp v2Response, err error) {
	done, err := x.allowed.wait()
	if err != nil {
		return resp, err
	}
	defer done()
	// etcd's client gives up on a reply whose headers are slow to come. Without
	// this header, Caddy's encode would hold them until the body.
	x.w.Header().Set("Incremental", "?1")
	x.setIndex(t.Rev)
	x.start(http.StatusOK, "application/json")
	_ = http.NewResponseController(x.w).Flush()
	from := cmp.Or(req.waitIndex, t.Rev+1)
	err = x.registry.await(x.r.Context(), t, func(t *token) bool {
		for _, m := range t.since(from) {
			if req.member == "" || req.member == m.ID {
				resp = v2Response{Action: "create", Node: memberNode(t, m)}
				return true
			}
		}
		return false
	})
	return resp, err
}
